"""`diff`: opens two inputs, compares their columns and their rows, and reports in plain JSON values."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import pyarrow as pa

from shardmill import formats
from shardmill.dataset.inputs import common_format, split_names
from shardmill.dataset.manifest import Encoding
from shardmill.dataset.recipe import ids_text
from shardmill.errors import ShardmillError, UsageError, did_you_mean
from shardmill.formats.lookahead import one_ahead
from shardmill.job import Progress, local
from shardmill.job.source import Source, find_inputs, open_source, resolved, unchanged
from shardmill.job.spec import DiffSpec, ReadSpec, refuse_unused
from shardmill.schema import types
from shardmill.summaries import page
from shardmill.summaries.differences import Differences, NumberedRows, by_position, numbered
from shardmill.summaries.equality import are_comparable
from shardmill.summaries.inspection import splits_read
from shardmill.summaries.matching import Matcher
from shardmill.summaries.side_by_side import side_by_side
from shardmill.summaries.statistics import refuse_among_data, write_page
from shardmill.summaries.wording import SIDES, Report, comparison_lines


def compare(spec: DiffSpec, progress: Progress) -> Report:
    """Compare the two sides on this machine, and write the page if one is asked for."""
    absolute = resolved(spec)
    if absolute.html:
        refuse_among_data(absolute.html, absolute.input + absolute.other)
    sources = _opened(absolute)
    for source in sources:
        local.settle(source, progress)
    schemas = [local.read(source).schema for source in sources]
    _check_key(spec, schemas)
    differences = Differences(schemas, [source.format.is_text for source in sources], spec.key, spec.head)
    has_splits = [bool(splits_read(source)) for source in sources]
    progress.begin("compare", None)
    with unchanged(sources[0].sections + sources[1].sections):
        for split in _splits(sources) if all(has_splits) else [None]:
            differences.begin(split)
            with ExitStack() as stack:
                sides = [_rows(source, split, differences.names, by_split=all(has_splits)) for source in sources]
                sides = sides if spec.workers == 1 else [stack.enter_context(one_ahead(rows)) for rows in sides]
                if spec.key:
                    Matcher(differences, spec.temp_dir).match(sides)
                else:
                    by_position(differences, *sides)
    report = _report(spec, sources, schemas, differences)
    if absolute.html:
        title = " against ".join(map(page.title_of, (spec.input, spec.other)))
        write_page(absolute.html, page.html(side_by_side(sources, progress), title, comparison_lines(report)))
    return report


def _opened(spec: DiffSpec) -> list[Source]:
    """Give each side the options for reading that apply to it. One that applies to neither is refused."""
    shared = spec.only(ReadSpec)
    specs = [shared, shared.with_values(input=spec.other, input_manifest=None)]
    if spec.input_format:
        sureness = [_sureness(each) for each in specs]
        specs = [
            each if own == min(sureness) else each.with_values(input_format=None)
            for each, own in zip(specs, sureness, strict=True)
        ]
    if spec.input_split is not None:
        whole = [each.with_values(input_split=None) for each in specs]
        has_splits = [bool(split_names(find_inputs(each).entries)) for each in whole]
        specs = [specs[side] if has_splits[side] or not any(has_splits) else whole[side] for side in (0, 1)]
    by_format = [option.name for option in shared.described() if formats.takers(option.name)]
    sources = [open_source(each.with_defaulted(by_format)) for each in specs]
    refuse_unused(shared.with_defaulted(sources[1].format.options), sources[0].format)
    return sources


def _sureness(spec: ReadSpec) -> int:
    """How well a side tells its format without --from: not at all, by a name that could mislead, or for certain."""
    try:
        entries = find_inputs(spec.with_values(input_format=None, input_split=None)).entries
        format = common_format(entries)
    except ShardmillError:
        return 0
    if all(entry.manifest for entry in entries):
        return 2
    if not any(formats.by_name(entry.file.path) for entry in entries):
        return 0
    return 1 if format.is_text or format.takes_any_file else 2


def _check_key(spec: DiffSpec, schemas: Sequence[pa.Schema]) -> None:
    for name in spec.key:
        for paths, schema in zip((spec.input, spec.other), schemas, strict=True):
            if name not in schema.names:
                raise UsageError(f"--key: there is no column {name!r}", did_you_mean(name, schema.names), path=paths[0])


def _splits(sources: Sequence[Source]) -> list[str | None]:
    """Every split of either side, and None if some files are in no split."""
    named: list[str | None] = [name for source in sources for name in splits_read(source)]
    return list(dict.fromkeys(named + [section.split for source in sources for section in source.sections]))


def _rows(source: Source, split: str | None, names: list[str], *, by_split: bool) -> Iterator[NumberedRows]:
    sections = [section for section in source.sections if section.split == split] if by_split else None
    return numbered(local.read(source, sections), names)


def _encodings(source: Source) -> dict[str, Encoding]:
    return {name: each for dataset in source.datasets for name, each in dataset.recipe.encodings.items()}


def _columns(sources: Sequence[Source], schemas: Sequence[pa.Schema], differences: Differences) -> Report:
    (a, b), names = schemas, differences.names
    shared, (ids_a, ids_b) = set(names), map(_encodings, sources)
    return {
        "only_in_a": [name for name in a.names if name not in shared],
        "only_in_b": [name for name in b.names if name not in shared],
        "same_order": names == [name for name in b.names if name in shared],
        "types": {
            name: {"a": types.spell(own), "b": types.spell(other), "comparable": are_comparable(own, other)}
            for name in names
            if (own := a.field(name).type) != (other := b.field(name).type)
        },
        # The same number would mean two things.
        "ids": {
            name: {"a": ids_text(ids_a[name]), "b": ids_text(ids_b[name])}
            for name in names
            if name in ids_a and name in ids_b and ids_a[name] != ids_b[name]
        },
        "changed": {name: count for name in names if (count := differences.by_column[name])},
    }


def _report(spec: DiffSpec, sources: list[Source], schemas: list[pa.Schema], differences: Differences) -> Report:
    counts, columns = differences.counts, _columns(sources, schemas, differences)
    faults = [columns[name] for name in ("only_in_a", "only_in_b", "ids")]
    sides = {
        name: {
            "input": list(paths),
            "format": source.format.name,
            "rows": counts["equal"] + counts["changed"] + counts[f"only_in_{name}"],
            "splits": splits_read(source),
            "notes": source.notes,
        }
        for name, paths, source in zip(SIDES, (spec.input, spec.other), sources, strict=True)
    }
    return {
        "equal": not any(faults) and counts["equal"] == sum(counts.values()),
        **sides,
        "key": list(spec.key),
        "columns": columns,
        "rows": counts,
        "first": differences.first,
    }
