"""The options of `stats`. The command line builds its help from this module."""

from typing import Self

from pydantic import Field, field_validator, model_validator

from shardmill.job.spec import Engine, ReadSpec
from shardmill.schema.yaml_file import mistake


class StatsSpec(ReadSpec):
    html: str | None = Field(default=None, description="Also write a page with charts to this .html file.")
    engine: Engine = Field(default="local", description="What runs the survey.")
    engine_args: tuple[str, ...] = Field(default=(), description="Arguments for Spark or Beam.")
    temp_dir: str | None = Field(default=None, description="A folder that Beam's workers share with this process.")

    @field_validator("html")
    @classmethod
    def _check_html(cls, path: str | None) -> str | None:
        # `--html data/*.csv` would otherwise overwrite the first input.
        if path is not None and not path.lower().endswith((".html", ".htm")):
            raise ValueError(f"{path!r} is not a page's name. End it with .html")
        return path

    @model_validator(mode="after")
    def _check_engine(self) -> Self:
        if self.engine_args and self.engine == "local":
            raise mistake("the local engine takes no arguments. Choose spark or beam", "engine")
        return self
