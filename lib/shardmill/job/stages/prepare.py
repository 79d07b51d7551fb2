"""Prepare: once the input's schema is settled, makes the steps and decides all about the output. It has no tasks."""

from collections.abc import Iterator

from shardmill.dataset import tfds
from shardmill.dataset.manifest import Manifest
from shardmill.errors import StorageError, listing
from shardmill.formats.base import Chunk
from shardmill.job.converting import Writing
from shardmill.job.plan import Job
from shardmill.job.stages import Stage
from shardmill.schema.model import Feature, Schema
from shardmill.steps.chain import Chain, consulted, helpers


def _prepare(job: Job, _: list[None]) -> None:
    spec, source, destination = job.run.spec, job.source, job.destination
    format, partition_by = spec.output_format, destination.partition_by
    source_schema = _without_unused(job, source.settled)
    chain = _chain(job, source_schema)
    schema, folder_columns = destination.schemas(chain.schema, keeps_partitions=job.keeps_partitions)
    splits = (chain.splitting and chain.splitting.split_names) or ()
    if chain.splitting is None:
        spec.refuse("train_split", "the rows have no splits", "Add --split or --split-column, or leave it out.")
    if not (format.has_records or source.batches.can_reread):
        spec.refuse("shard_size", f"data that is read only once becomes one {format.name} file")
    if spec.tfds:
        tfds.check(schema, destination.compression, splits)
    is_unchanged = spec.given_schema is None and spec.floats == "exact" and schema == source_schema and not partition_by
    copies_records = format.has_records and is_unchanged and all(step.keeps_records for step in chain.steps)
    sizes = spec.sizes if format.has_records and not (spec.is_single_file or spec.num_shards) else None
    job.manifest = Manifest(
        format.name,
        destination.compression,
        runs=(job.run.id,),
        schema=schema,
        shards=(),
        line_style=source.line_style,
        run_ids=(spec.run_id,) if spec.run_id else (),
        partition_by=partition_by,
        folder_columns=folder_columns,
        splits=splits,
        shard_size=sizes,
        options=spec.lasting,
        undecided=source.undecided,
        before_steps=_before_steps(source_schema, chain.schema, helpers(spec, source_schema)),
    )
    job.writing = Writing(
        reader=source.batches,
        source_schema=source_schema,
        chain=chain,
        output=job.manifest,
        path=spec.output,
        staging=job.run.staging,
        sizes=sizes,
        copies_records=copies_records and source.batches.passes_through(source.sections, schema),
        shuffle_seed=spec.seed if spec.shuffle else None,
        most_bad_rows=spec.most_bad_rows,
    )
    if chain.steps and format.has_records:
        chain.steps[-1].precede(job.writing.codec)


def _without_unused(job: Job, read: Schema) -> Schema:
    spec = job.run.spec
    if not (unasked := helpers(spec, read)):
        return read
    job.source.notes.append(f"The schema leaves out {len(unasked)} column(s): {listing(unasked)}.")
    # A misspelt column is left for its step to report, with the nearest name.
    unused = set(unasked) - consulted(spec) if read.features.keys() >= consulted(spec) else ()
    return Schema.of({name: each for name, each in read.features.items() if name not in unused}, record=read.record)


def _chain(job: Job, schema: Schema) -> Chain:
    source, base, place = job.source, job.destination.base, job.run.place

    def chunks() -> Iterator[Chunk]:
        return source.batches.read(source.sections, schema) if source.sections else iter(())

    def saved(name: str) -> str | None:
        return place.side_path(place.side_name(name)) if base and place.side_name(name) in base.side_files else None

    derives, input_splits = source.batches.derives, _input_splits(job)
    chain = Chain(job.run.spec, schema, derives=derives, chunks=chunks, input_splits=input_splits, saved=saved)
    if base and bool(base.splits) != (chain.splitting is not None):
        cause = "has splits, and this job none" if base.splits else "has no splits, unlike the input"
        raise StorageError(f"the dataset {cause}", "Write a new dataset.", path=place.path)
    source.notes += [note for step in chain.steps for note in step.notes]
    return chain


def _input_splits(job: Job) -> dict[str, str]:
    """Each file's split, where the output keeps them. Joining them would mix test rows into training."""
    spec = job.run.spec
    found = {section.file.path: section.stored and section.stored.split for section in job.source.sections}
    if len(set(found.values())) < 2 or spec.split or spec.split_column:
        return {}
    if spec.is_single_file:
        job.source.notes.append("The input's splits are joined in the one file. Choose one with --input-split.")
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


STAGE: Stage[Job, None, None] = Stage("prepare", None, _prepare)
