"""JSON Schemas for editors. `python -m shardmill.job.json_schemas FOLDER` writes them from the models."""

import json
import sys
from pathlib import Path
from typing import Any

from shardmill.job.pipeline import Pipeline
from shardmill.job.spec import JobSpec
from shardmill.schema.model import Schema


def _or_short_form(definition: dict[str, Any]) -> dict[str, Any]:
    return {"anyOf": [{"type": "string"}, definition]}


def json_schemas() -> dict[str, str]:
    """Each file's content, by its name."""
    schema, pipeline = Schema.model_json_schema(), Pipeline.model_json_schema()
    shared = schema["$defs"] = {name: _or_short_form(each) for name, each in schema["$defs"].items()}
    job = JobSpec.model_json_schema()
    del job["required"]  # any option may come from the defaults
    options = job["properties"]
    for name, option in options.items():
        if option.get("type") in ("array", "object"):
            options[name] = _or_short_form(option)
    options["non_finite"]["anyOf"][1]["additionalProperties"] = {"type": ["string", "number"]}
    options["vocabulary"]["anyOf"].append({"type": "array"})
    options["schema"] |= _or_short_form({key: value for key, value in schema.items() if key != "$defs"})
    variable = {"type": "string", "pattern": r"\$\{"}
    job["properties"] = {name: {"anyOf": [option, variable]} for name, option in options.items()}
    pipeline["$defs"] = shared | {"Job": job}
    pipeline["properties"]["defaults"] |= {"$ref": "#/$defs/Job"}
    pipeline["properties"]["jobs"]["additionalProperties"] = {"$ref": "#/$defs/Job"}
    pipeline["properties"]["variables"]["additionalProperties"] = {"type": ["string", "number", "boolean", "null"]}
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    documents = {"schema.schema.json": schema, "pipeline.schema.json": pipeline}
    return {name: json.dumps(dialect | document, indent=1) + "\n" for name, document in documents.items()}


if __name__ == "__main__":
    for file_name, content in json_schemas().items():
        Path(sys.argv[1], file_name).write_text(content, "utf-8")
