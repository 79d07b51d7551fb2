"""Shardmill in an Airflow DAG."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardmill.airflow.operator import ConvertOperator

__all__ = ["ConvertOperator"]


def provider_info() -> dict[str, Any]:
    return {
        "package-name": "shardmill",
        "name": "Shardmill",
        "description": "Tables and text to right-sized TFRecord shards, and back.",
        "operators": [{"integration-name": "Shardmill", "python-modules": ["shardmill.airflow.operator"]}],
    }


# Airflow imports this module for provider_info while it is itself still being imported.
def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(import_module("shardmill.airflow.operator"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
