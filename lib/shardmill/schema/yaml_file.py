"""YAML files read into pydantic models, with each mistake traced to its line."""

import re
from collections.abc import Iterator, Mapping
from functools import reduce
from operator import getitem
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from shardmill.errors import SchemaError, did_you_mean, excerpt

Location = tuple[str | int, ...]
M = TypeVar("M", bound=BaseModel)

_MOST_VALUES = 2_000_000
_NULL, _MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"
_SLIPS = {
    r"^ *\t": "Indent with spaces, not tabs.",
    "\u00a0": "The line has a no-break space: type a plain one in its place.",
    r":\s+%": "Put a value that starts with % in quotes.",
    r"\{.*\$\{": "Inside { }, put a value with ${...} in quotes.",
}


class Model(BaseModel):
    """A frozen model that answers an unknown key with the nearest known one."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, ser_json_inf_nan="strings")

    @model_validator(mode="before")
    @classmethod
    def _prepare(cls, given: Any) -> Any:
        given = cls.from_short_form(given)
        if isinstance(given, Mapping):
            known = [field.alias or name for name, field in cls.model_fields.items()]
            for key in given:
                if key not in known:
                    hint = did_you_mean(str(key), known)
                    if any(bracket in str(key) for bracket in ")>"):
                        hint = "Inside { }, put a type with a comma in quotes."
                    raise mistake(f"{key!r} is not a known key. {hint}", key)
        return given

    @classmethod
    def from_short_form(cls, given: Any) -> Any:
        return given


def mistake(message: str, *below: str | int) -> PydanticCustomError:
    """An error for a validator to raise about a key below the model that it checks."""
    return PydanticCustomError("mistake", "{message}", {"below": below, "message": message})


def mistakes(error: ValidationError) -> Iterator[tuple[Location, str]]:
    for detail in error.errors():
        context, location = detail.get("ctx", {}), detail["loc"]
        if detail["type"] == "literal_error":
            words = context["expected"].split("'")[1::2]
            message = f"{excerpt(detail['input'])} is not allowed. {did_you_mean(str(detail['input']), words)}"
        elif detail["type"] == "missing":
            message = "this key is missing. Add it"
        elif detail["type"] in ("value_error", "mistake"):
            message = detail["msg"].removeprefix("Value error, ")
        else:
            expected = detail["msg"].replace("tuple", "list").replace("dictionary", "mapping")
            message = f"{expected.partition(' or instance')[0]}; found {excerpt(detail['input'])}"
        yield (*location, *context.get("below", ())), message if message[-1] in ".?" else message + "."


class Document:
    """A YAML file's content. Scalars stay text, so `007` and `no` mean what the model says they mean."""

    def __init__(self, content: bytes, path: str) -> None:
        self.path = path
        self._lines: dict[Location, int] = {(): 1}
        self._count = 0
        try:
            root = yaml.compose(content, Loader=yaml.SafeLoader)
            self.data: Any = {} if root is None else self._plain(root, ())
        except yaml.MarkedYAMLError as error:
            is_unfinished = any(word in (error.context or "") for word in ("flow", "simple key", "quoted scalar"))
            mark = error.context_mark if is_unfinished else error.problem_mark
            problem = f"{error.context}, {error.problem}" if str(error.problem).startswith("but") else error.problem
            raise self._invalid(f"this is not valid YAML: {problem}", mark) from error
        except yaml.reader.ReaderError as error:
            # The position counts characters where they could be decoded, and otherwise bytes.
            text = content.decode("utf-8" if error.encoding == "unicode" else "latin-1", "replace")
            line = text.count("\n", 0, error.position) + 1
            remedy = "Save the file as UTF-8, without control characters."
            raise SchemaError("this is not YAML text", remedy, path=path, place=f"line {line}") from error
        except RecursionError as error:
            raise self._invalid("it nests too deeply, or an alias contains itself", None) from error

    def _invalid(self, cause: str, mark: Any) -> SchemaError:
        place = f"line {mark.line + 1}" if mark else None
        line = re.split("[\r\n\0]", mark.buffer[mark.pointer - mark.column :], maxsplit=1)[0] if mark else ""
        remedy = next((remedy for sign, remedy in _SLIPS.items() if re.search(sign, line)), "Mend the YAML.")
        return SchemaError(cause, remedy, path=self.path, place=place)

    def _plain(self, node: yaml.Node, location: Location) -> Any:
        self._count += 1
        if self._count > _MOST_VALUES:
            raise self._invalid(f"its aliases expand to over {_MOST_VALUES:,} values", node.start_mark)
        self._lines.setdefault(location, node.start_mark.line + 1)
        if isinstance(node, yaml.SequenceNode):
            return [self._plain(item, (*location, index)) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag == _NULL else node.value
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._invalid("a key must be a word", key.start_mark)
            if key.tag == _MERGE:
                for base in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(base, yaml.MappingNode):
                        raise self._invalid("<< takes a mapping", key.start_mark)
                    merged = self._plain(base, location) | merged
            elif key.value in own:
                raise self._invalid(f"{key.value!r} is given twice", key.start_mark)
            else:
                self._lines[(*location, key.value)] = key.start_mark.line + 1
                own[key.value] = self._plain(value, (*location, key.value))
        return merged | own

    def line(self, location: Location) -> int:
        while location not in self._lines:
            dashed = (*location[:-1], str(location[-1]).replace("_", "-"))  # options take either spelling
            location = dashed if dashed in self._lines else location[:-1]
        return self._lines[location]

    def inherit(self, part: tuple[str, ...], own: dict[str, Any], base: Location, defaults: dict[str, Any]) -> None:
        """Set a part to its own keys over some defaults, which keep their lines."""
        spelt = {key.replace("-", "_") for key in own}
        inherited = {key: value for key, value in defaults.items() if key.replace("-", "_") not in spelt}
        self._lines |= {(*part, key): self.line((*base, key)) for key in inherited}
        reduce(getitem, part[:-1], self.data)[part[-1]] = inherited | own

    def validate(self, model: type[M], part: tuple[str, ...] = ()) -> M:
        try:
            return model.model_validate(reduce(getitem, part, self.data))
        except ValidationError as error:
            raise report(error, self, part) from None


def report(error: ValidationError, document: Document | None = None, part: Location = ()) -> SchemaError:
    """All of a model's mistakes as one error, a line each."""
    lines = []
    for inner, message in mistakes(error):
        location = (*part, *inner)
        where = [f"{document.path}, line {document.line(location)}"] if document else []
        where += [".".join(map(str, location))] if location else []
        lines.append(": ".join([*where, message]))
    *earlier, last = lines
    cause, _, remedy = last.partition(". ")
    return SchemaError("\n".join([*earlier, cause.removesuffix(".")]), remedy)
