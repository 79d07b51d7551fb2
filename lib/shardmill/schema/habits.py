"""How JSON input spelt each key's nulls: by leaving the key out, or as `null`.

A feature's `habits` say so for each path inside it. The path of its own key is `.`, and that of a field is `./a/b`;
lists and maps add nothing to a path. Where a key has both spellings, the one that came first is its habit, and a
batch has one more column, which lists each row's exceptions by their index among the row's objects at that path.
"""

from collections.abc import Iterator, Mapping

import pyarrow as pa

from shardmill.schema.model import Feature, Schema

OMITTED, EXPLICIT, OWN = "omitted", "explicit", "."

Habits = Mapping[str, str]


def below(path: str, key: str) -> str:
    return f"{path}/{key.replace('~', '~0').replace('/', '~1')}"


def keys_of(path: str) -> list[str]:
    return [key.replace("~1", "/").replace("~0", "~") for key in path.split("/")[1:]]


def both(first: str, second: str) -> str:
    """The habit of some objects and later ones. It is empty where no value was null."""
    return (
        first
        if first == second
        else "+".join(dict.fromkeys(word for habit in (first, second) for word in habit.split("+") if word))
    )


def omits(habit: str) -> bool:
    return habit.startswith(OMITTED)


def with_habits(feature: Feature, *each: Habits | None) -> Feature:
    """The feature with the habits of several inputs, in their order."""
    joined: dict[str, str] = {}
    for habits in each:
        joined |= {path: both(joined.get(path, ""), habit) for path, habit in (habits or {}).items() if habit}
    return feature if joined == (feature.habits or {}) else feature.changed(habits=dict(sorted(joined.items())) or None)


def after(earlier: Mapping[str, Feature], schema: Schema) -> Schema:
    """The schema for rows that follow a dataset's, whose records already rely on its habits."""
    changed = {
        name: with_habits(feature, earlier[name].habits, feature.habits)
        for name, feature in schema.features.items()
        if name in earlier and earlier[name].habits
    }
    return Schema.of(schema.features | changed, record=schema.record) if changed else schema


def exceptions(name: str, feature: Feature) -> Iterator[tuple[str, str]]:
    """Yield each path of a feature that has exceptions, with the name of their column."""
    for path, habit in (feature.habits or {}).items():
        if "+" in habit:
            yield path, f"{feature.column_names(name)[0]}#not_{habit.partition('+')[0]}{path}"


def exception_columns(schema: Schema) -> list[str]:
    return [column for name, each in schema.features.items() if each.habits for _, column in exceptions(name, each)]


def without_exceptions(batch: pa.RecordBatch, schema: Schema) -> pa.RecordBatch:
    """The batch with only the table's own columns."""
    names = [name for name in exception_columns(schema) if name in batch.schema.names]
    return batch.drop_columns(names) if names else batch


def with_exceptions(table: pa.RecordBatch, source: pa.RecordBatch, schema: Schema) -> pa.RecordBatch:
    """The table with those of the schema's exceptions that another batch of the same rows has."""
    for name in exception_columns(schema):
        if name in source.schema.names and name not in table.schema.names:
            table = table.append_column(name, source.column(name))
    return table
