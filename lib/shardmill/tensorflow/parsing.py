"""Parse specs for `tf.io`."""

import os
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from shardmill.errors import needs_extra
from shardmill.schema.model import Schema
from shardmill.schema.parsing import Tensor, tensors
from shardmill.schema.tf_export import Repeated, Symbol, call
from shardmill.summaries.inspection import schema_at

with needs_extra("tensorflow"):
    import tensorflow as tf


def parse_spec(schema: Schema | str | os.PathLike[str]) -> Any:
    """The features for `tf.io.parse_example`, from a Schema, a schema file or a dataset.

    For SequenceExamples it is a pair: the context's features and the feature lists'.

    Args:
        schema: A Schema, or the path of a schema file or of a dataset.
    """
    schema = schema if isinstance(schema, Schema) else schema_at(os.fspath(schema))
    context, lists = specs(tensors(schema))
    return context if schema.record == "example" else (context, lists)


def specs(every: Sequence[Tensor]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The context's features and the feature lists'."""
    context, lists = (
        {tensor.name: _made(call(tensor)) for tensor in every if tensor.in_steps == in_steps}
        for in_steps in (False, True)
    )
    return context, lists


def _made(value: Any) -> Any:
    if isinstance(value, Symbol):
        found = attrgetter(value.path)(tf)
        return (
            found if value.arguments is None else found(**{name: _made(each) for name, each in value.arguments.items()})
        )
    if isinstance(value, Repeated):
        return [value.value] * value.times
    return [_made(each) for each in value] if isinstance(value, list) else value
