"""The driver's work before any record is written: from an input to write tasks."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa

from shardmill.dataset import tfds
from shardmill.dataset.manifest import Manifest
from shardmill.errors import StorageError, listing
from shardmill.formats.base import Advance, Chunk, Section
from shardmill.formats.lines import LineReader, LineStyle
from shardmill.formats.names import without_codec
from shardmill.formats.tfrecord.reader import TFRecordReader
from shardmill.job import planning, resume, source
from shardmill.job.converting import Converter, Writing
from shardmill.job.destination import Destination, Outcome
from shardmill.job.resume import Receipts
from shardmill.job.source import Source, open_input
from shardmill.job.spec import cores
from shardmill.job.state import Job
from shardmill.schema.appending import for_text
from shardmill.schema.model import Feature, Schema
from shardmill.steps import chain
from shardmill.steps.base import Tally
from shardmill.steps.chain import Steps

_MOST_TALLIES = 256  # each may return millions of values


def start(destination: Destination, source: Source | None) -> Job:
    job, run, base = Job(destination, outcome=destination.outcome), destination.run, destination.base
    if job.outcome is None:
        source = job.reading = source or open_input(run.spec, run.spec.output, run.section_bytes)
        if source.paths:
            run.target.check(destination.present, source.paths)
        if base and source.schema is None and isinstance(source.reader, LineReader):
            source.schema = for_text(base.schema, base.before_steps)
        source.schema = chain.reading_schema(run.spec, source.schema)
        source.numbers_rows = run.spec.needs_row_numbers
        job.shared = source.reader
        job.schedule("scan", source.scan_tasks())
    return job


def after_scan(job: Job, scans: list[Any]) -> None:
    job.reading.align(scans)
    job.shared, tasks = job.reading.survey_work()
    job.schedule("survey", tasks)


def after_survey(job: Job, summaries: list[Any]) -> None:
    spec, source, destination = job.run.spec, job.reading, job.destination
    format, partition_by = spec.output_format, destination.partition_by
    is_as_it_is = source.schema is None and spec.floats == "exact" and format == "tfrecord" and not partition_by
    source_schema = _without_unused(job, source.settle(source.count(summaries)))
    steps = _steps(job, source_schema)
    schema, folder_columns = destination.schemas(steps.schema, keeps_partitions=job.keeps_partitions)
    splits = steps.splitting.names if steps.splitting else ()
    if spec.tfds:
        tfds.check(schema, destination.compression, splits)
    reader = source.batches
    is_as_it_is = is_as_it_is and schema == source_schema and steps.keep_records
    sizes = spec.sizes if format == "tfrecord" and not (spec.is_single_file or spec.num_shards) else None
    job.manifest = Manifest(
        format,
        destination.compression,
        (job.run.id,),
        schema,
        (),
        source.line_style,
        run_ids=(spec.run_id,) if spec.run_id else (),
        partition_by=partition_by,
        folder_columns=folder_columns,
        splits=splits,
        shard_size=sizes,
        options=spec.lasting,
        before_steps=_before_steps(source_schema, steps.schema, chain.unasked(spec, source_schema)),
    )
    job.shared = Writing(
        reader,
        source_schema,
        steps,
        schema,
        job.run.staging,
        format,
        destination.compression,
        sizes,
        is_as_it_is and isinstance(reader, TFRecordReader) and reader.passes_through(source.sections, schema),
        source.line_style or LineStyle(),
        "\t" if without_codec(spec.output)[0].endswith((".tsv", ".tab")) else ",",
        partition_by,
        spec.seed if spec.shuffle else None,
        spec.most_bad_rows,
    )
    if steps.learners:
        job.schedule("tally", planning.numbered_tasks(source.sections, _MOST_TALLIES))
    else:
        _schedule_writing(job)


def _without_unused(job: Job, read: Schema) -> Schema:
    spec = job.run.spec
    if not (unasked := chain.unasked(spec, read)):
        return read
    job.reading.notes.append(f"The schema leaves out {len(unasked)} column(s): {listing(unasked)}.")
    # A misspelt column is left for its step to report, with the nearest name.
    unused = set(unasked) - set(spec.columns_consulted) if read.features.keys() >= set(spec.columns_consulted) else ()
    return Schema.of({name: each for name, each in read.features.items() if name not in unused}, record=read.record)


def _steps(job: Job, schema: Schema) -> Steps:
    source, base, place = job.reading, job.destination.base, job.run.place

    def chunks() -> Iterator[Chunk]:
        return source.batches.read(source.sections, schema) if source.sections else iter(())

    def saved(name: str) -> str | None:
        return place.side_path(place.side_name(name)) if base and place.side_name(name) in base.side_files else None

    steps = chain.build(
        job.run.spec,
        schema,
        derives=source.batches.derives,
        chunks=chunks,
        input_splits=_input_splits(job),
        saved=saved,
    )
    if base and bool(base.splits) != (steps.splitting is not None):
        cause = (
            "the dataset has splits, and this job none"
            if base.splits
            else "the dataset has no splits, unlike the input"
        )
        raise StorageError(cause, "Write a new dataset.", path=place.path)
    if steps.windows and (others := [name for name in steps.windows.tokenize.schema.features if name != "tokens"]):
        source.notes.append(f"A window spans rows, so it leaves out {listing(others)}.")
    return steps


def _input_splits(job: Job) -> dict[str, str]:
    """Each file's split, where the output keeps them. Joining them would mix test rows into training."""
    spec = job.run.spec
    found = {section.file.path: section.stored and section.stored.split for section in job.reading.sections}
    if len(set(found.values())) < 2 or spec.split or spec.split_column:
        return {}
    if spec.is_single_file:
        job.reading.notes.append("The input's splits are joined in the one file. Choose one with --input-split.")
        return {}
    if loose := [path for path, name in found.items() if not name]:
        cause = "it belongs to no split, unlike other files of the input"
        raise StorageError(cause, "Convert it apart, or split everything anew with --split.", path=loose[0])
    return {path: name for path, name in found.items() if name}


def _before_steps(read: Schema, written: Schema, unasked: list[str]) -> dict[str, Feature | None]:
    if written is read:
        return {}
    names = dict.fromkeys([*read.features, *written.features])
    return {
        name: read.features.get(name)
        for name in names
        if name not in unasked and read.features.get(name) != written.features.get(name)
    }


def tally(writing: Writing, task: planning.WriteTask, advance: Advance) -> list[pa.Table]:
    converter, tallies = Converter(writing, task.first_row), list(map(Tally, writing.steps.learners))
    with source.unchanged(task.sections, checks_success=False):
        for chunk in converter.chunks(task.sections):
            for seen in converter.training_values(chunk):
                for each, values in zip(tallies, seen, strict=True):
                    each.count(values)
            advance(chunk.weight)
    return [each.table() for each in tallies]


def after_tally(job: Job, results: list[list[pa.Table]]) -> None:
    for index, total in enumerate(list(map(Tally, job.shared.steps.learners))):
        for tables in results:
            total.add(tables[index])
        total.teach()
    _schedule_writing(job)


def _schedule_writing(job: Job) -> None:
    spec, source, writing = job.run.spec, job.reading, job.shared
    if job.run.key:
        folder = job.run.place.staging(job.run.key)
        steps = writing.steps.settings(), writing.steps.side_files()
        basis = resume.digest(
            writing.source_schema, writing.schema, writing.compression, writing.partition_by, steps, writing.line_style
        )
        job.shared = replace(writing, receipts=Receipts(folder, basis, resume.may_have_receipts(folder)))
    # Parquet files do not concatenate, so one task writes a single one.
    in_one = spec.is_single_file and writing.format == "parquet"
    tasks = planning.write_tasks(job.shared, source.sections, spec.sizes, in_one=in_one, estimates=spec.dry_run)
    # A caller's own iterator may have to stay in its thread.
    if spec.engine == "local" and writing.reader.can_reread and len(tasks) < (spec.workers or cores()):
        tasks = [task._replace(has_spare_core=True) for task in tasks]
    job.schedule("write", tasks)
    if spec.dry_run:
        expected = [task.expected_total for task in job.tasks]
        size = "" if None in expected else f" about {sum(each or 0 for each in expected) / 1e6:,.1f} MB with"
        note = f"A real run would write{size} {len(writing.schema.features)} feature(s), in {len(job.tasks)} task(s)."
        job.outcome = Outcome(job.manifest, [*source.notes, note])
        job.schedule(None, [])


def weigh_splits(sections: list[Section]) -> int:
    return sum(section.weight for section in sections)
