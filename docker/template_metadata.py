"""Prints the Flex Template's metadata, so that its parameters are the job's options."""

import json
from typing import Any

from shardmill.job.spec import JobSpec

_NOT_FOR_DATAFLOW = ("engine", "engine_args", "workers", "temp_dir", "transform")


def metadata() -> dict[str, Any]:
    parameters = [
        {
            "name": field.alias or name,
            "label": (field.alias or name).replace("_", " ").capitalize(),
            "helpText": field.description,
            "isOptional": not field.is_required(),
        }
        for name, field in JobSpec.model_fields.items()
        if name not in _NOT_FOR_DATAFLOW
    ]
    return {
        "name": "Shardmill",
        "description": "Converts CSV, Parquet, JSON Lines and text to right-sized TFRecord shards, and back.",
        "parameters": sorted(parameters, key=lambda parameter: bool(parameter["isOptional"])),
    }


if __name__ == "__main__":
    print(json.dumps(metadata(), indent=2))
