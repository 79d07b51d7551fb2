"""What an option declares about itself, and what every group of options can do."""

import inspect
import keyword
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar, get_args, get_origin

from pydantic import BeforeValidator, ValidationError, model_validator

from shardmill.errors import UsageError, did_you_mean, excerpt, in_python
from shardmill.schema.yaml_file import Model, mistake, mistakes

F = TypeVar("F", bound=Callable[..., Any])
G = TypeVar("G", bound="Options")


@dataclass(frozen=True)
class Option:
    """Annotates a field with all that the interfaces need to know about it."""

    help: str
    metavar: str = ""
    needs: str = ""  # another option, without which this one means nothing
    is_path: bool | Callable[[str], bool] = False  # whether its text, or which of its texts, are paths
    # Its part in a dataset's recipe. A meaning is inherited by appends and by --like, and a layout by appends alone.
    # A filter is never assumed.
    role: Literal["meaning", "layout", "filter"] | None = None
    is_flag: bool = True  # whether the command line has a flag for it
    python_type: str = ""  # what Python may pass, where the field's own type does not tell
    # `Options.described` fills in the rest.
    field: str = ""
    name: str = ""
    group: str = ""
    default: Any = None
    kinds: tuple[Any, ...] = ()  # the types that the field's own is made of
    choices: tuple[str, ...] = ()

    @property
    def flag(self) -> str:
        return f"--{self.name.replace('_', '-')}"

    @property
    def keyword(self) -> str:
        return self.name + "_" * keyword.iskeyword(self.name)

    @property
    def text(self) -> str:
        return self.help + (f" Default: {self.default}." if isinstance(self.default, str | int) else "")


class Options(Model):
    """A group of options. Each field is annotated with an Option."""

    heading: ClassVar[str]
    choices: ClassVar[Mapping[str, Collection[str]]] = {}  # for the options whose values a table elsewhere lists

    @classmethod
    def of(cls, **options: Any) -> Self:
        """Check the options, and raise UsageError for the first mistake."""
        try:
            return cls.model_validate(options)
        except ValidationError as error:
            location, message = next(mistakes(error))
            cause, _, remedy = message.partition(". ")
            option = f"--{str(location[0]).replace('_', '-')}: " if location else ""
            raise UsageError(option + cause.removesuffix("."), remedy) from None

    @classmethod
    def described(cls) -> Iterator[Option]:
        for field, info in cls.model_fields.items():
            (option,) = (each for each in info.metadata if isinstance(each, Option))
            group = next(each for each in cls.__mro__ if field in inspect.get_annotations(each))
            name, kinds = info.alias or field, tuple(_kinds(info.annotation))
            choices = tuple(cls.choices.get(name) or (kind for kind in kinds if isinstance(kind, str)))
            default = inspect.Parameter.empty if info.is_required() else info.default or None
            yield replace(
                option,
                field=field,
                name=name,
                group=vars(group)["heading"],
                default=default,
                kinds=kinds,
                choices=choices,
            )

    @classmethod
    def from_short_form(cls, given: Any) -> Any:
        """Take `shard-size` and `from_` for `shard_size` and `from`, and path objects for paths."""
        if not isinstance(given, Mapping):
            return given
        options = {str(key).replace("-", "_").removesuffix("_"): _unwrapped(value) for key, value in given.items()}
        return {key: value for key, value in options.items() if value is not None}

    @model_validator(mode="after")
    def _check_each(self) -> Self:
        for option in self.described():
            value = getattr(self, option.field)
            if option.choices and value not in (None, *option.choices):
                raise mistake(f"{excerpt(value)} is not allowed. {did_you_mean(value, option.choices)}", option.name)
            if value and option.needs and not getattr(self, option.needs):
                needed = option.needs.replace("_", "-")
                raise mistake(f"it needs --{needed}. Add that, or leave this option out", option.name)
        return self

    def given(self) -> dict[str, Any]:
        """The options that were set, by their public names."""
        return {
            each.name: getattr(self, each.field) for each in self.described() if each.field in self.model_fields_set
        }

    def only(self, group: type[G]) -> G:
        """One group of these options, without the others."""
        return group.model_construct(
            self.model_fields_set & group.model_fields.keys(),
            **{name: getattr(self, name) for name in group.model_fields},
        )

    def with_paths(self, resolve: Callable[[str], str]) -> Self:
        """A copy in which `resolve` has been applied to every path."""

        def resolved(value: Any, is_path: Any) -> Any:
            if isinstance(value, dict):  # its values may also be lists of words, which are no paths
                return {key: resolve(each) if isinstance(each, str) else each for key, each in value.items()}
            if isinstance(value, tuple):
                return tuple(map(resolve, value))
            return resolve(value) if value and (is_path is True or is_path(value)) else value

        paths = (option for option in self.described() if option.is_path)
        return self.model_copy(update={each.field: resolved(getattr(self, each.field), each.is_path) for each in paths})


def documented(group: type[Options], *left_out: str) -> Callable[[F], F]:
    """Show a group's options in the signature and the `help` of a function that takes them as `**options`."""

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        *own, rest = signature.parameters.values()
        options = [each for each in group.described() if each.name not in (*left_out, *signature.parameters)]
        added = [
            inspect.Parameter(each.keyword, inspect.Parameter.KEYWORD_ONLY, default=each.default) for each in options
        ]
        function.__signature__ = signature.replace(parameters=[*own, *added, rest])  # type: ignore[attr-defined]
        lines = [f"    {each.keyword}: {in_python(each.text)}" for each in options]
        function.__doc__ = "\n".join([inspect.cleandoc(function.__doc__ or ""), "", "Options:", *lines])
        return function

    return decorate


def _kinds(annotation: Any) -> Iterator[Any]:
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        yield from parts
    elif origin in (None, tuple, dict):
        yield origin or annotation
    else:
        yield from (kind for part in (parts[:1] if origin is Annotated else parts) for kind in _kinds(part))


def _unwrapped(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_unwrapped(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _names(given: Any) -> Any:
    return [name.strip() for name in given.split(",") if given] if isinstance(given, str) else given


def pairs_in(given: Any) -> Any:
    """Read `a=1,b`, or a list of such entries, as a mapping."""
    if not isinstance(listed := _names(given), list):
        return {spelt(key): value for key, value in given.items()} if isinstance(given, Mapping) else given
    pairs = [str(each).partition("=") for each in listed]
    mapping = {name.strip(): value.strip() if sign else None for name, sign, value in pairs}
    if len(mapping) < len(pairs):
        raise ValueError("it gives a name twice. Give each once")
    return mapping


def spelt(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


Names = Annotated[tuple[str, ...], BeforeValidator(_names)]
PAIRS = BeforeValidator(pairs_in)
