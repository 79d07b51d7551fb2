"""Which of a folder's files are input, and what format the input has."""

import re
from posixpath import splitext

from shardmill import formats
from shardmill.dataset.inputs.entries import InputFile, Inputs
from shardmill.dataset.tfds import INFO
from shardmill.errors import DataError, StorageError
from shardmill.formats import Format
from shardmill.formats.tfrecord.framing import is_tfrecord
from shardmill.storage import archives, files

_NOTICE = r"(readme|licen[sc]e|(?-i:LICEN[SC]E-[A-Z]+|COPYING|NOTICE))"
# What people and tools keep beside data, and which holds no rows.
_NEVER_DATA = re.compile(
    rf".*\.(md|pbtxt|ya?ml|tfindex|crc|cff)|{_NOTICE}(\.(te?xt|rst|html|pdf))?|thumbs\.db|desktop\.ini|~\$.*"
    r"|.*_\$folder\$",
    re.IGNORECASE,
)
# These are data only among files like them.
_SELDOM_DATA = re.compile(rf"{_NOTICE}\.\w+|dataset_info\.json|features\.json", re.IGNORECASE)


def is_side_file(path: str) -> bool:
    name = files.name(path)
    return bool(_NEVER_DATA.fullmatch(name) or _SELDOM_DATA.fullmatch(name))


def takes_every_file(format: Format | None) -> bool:
    """Whether even a README or an archive is a row."""
    return format is not None and format.takes_any_file and not format.suffixes


def named_format(entry: InputFile) -> Format | None:
    return formats.FORMATS[entry.manifest.format] if entry.manifest else formats.by_name(entry.file.path)


def _kind(entry: InputFile) -> Format | str:
    return named_format(entry) or splitext(entry.file.path)[1].lower()


def without_side_files(entries: list[InputFile], format: Format | None, inputs: Inputs) -> list[InputFile]:
    sides = {each.file.path: each for each in entries if not each.manifest and is_side_file(each.file.path)}
    if not sides:
        return entries
    data = [entry for entry in entries if entry.file.path not in sides]
    doubtful = [entry for path, entry in sides.items() if not _NEVER_DATA.fullmatch(files.name(path))]
    kinds = {format, *map(_kind, data)} if doubtful else set()
    for entry in doubtful:
        is_info = files.name(entry.file.path) == INFO
        if _kind(entry) in kinds or not (data or format or is_info or INFO in map(files.name, sides)):
            if is_info:
                cause = "its name is that of a description, but it has the format of the input's other files"
                raise DataError(cause, "Name the files to read with a glob.", path=entry.file.path)
            data.append(sides.pop(entry.file.path))
    inputs.skipped += sorted(sides)
    return data


def of_format(entries: list[InputFile], format: Format, inputs: Inputs) -> list[InputFile]:
    """The files that --from chooses. If it would choose none, it says how to read them all."""
    own: list[InputFile] = []
    others, is_named = [], False
    for entry in entries:
        named = named_format(entry)
        is_own = named is not None and named.reader == format.reader
        is_named |= is_own
        if is_own or not (named or formats.foreign_suffix(entry.file.path)):
            own.append(entry)
        else:
            others.append(entry)
    if format.is_text and not is_named:  # one kind of text is often named as another
        own += [entry for entry in others if (named := named_format(entry)) and named.is_text]
        others = [entry for entry in others if not ((named := named_format(entry)) and named.is_text)]
    if not own:
        return entries
    inputs.other_formats += sorted(entry.file.path for entry in others)
    return own


def format_of(entry: InputFile) -> Format | None:
    if (named := named_format(entry)) or not entry.file.size:
        return named
    if is_tfrecord(entry.file):  # first, since a record's length could spell another format's magic
        return formats.RECORDS
    with files.open_read(entry.file.path) as stream:
        if told := formats.by_start(stream.read(16)):
            return told
    raise DataError(
        "neither its name nor its content tells its format",
        "Say which it is with --from, or leave it out with a glob.",
        path=entry.file.path,
    )


def common_format(entries: list[InputFile]) -> Format:
    first: dict[Format, str] = {}
    unnamed = []
    for entry in entries:
        if format := named_format(entry):
            first.setdefault(format, entry.file.path)
        else:
            unnamed.append(entry)
    for entry, format in zip(unnamed, files.in_parallel(format_of, unnamed), strict=True):
        if format:
            first.setdefault(format, entry.file.path)
    if len(first) > 1:
        raise DataError(
            "the input mixes formats: " + " but ".join(f"{path} is {format.name}" for format, path in first.items()),
            "Choose one format with --from, or the files with a glob.",
        )
    return next(iter(first), formats.RECORDS)


def check_members(entries: list[InputFile], format: Format | None) -> None:
    """Refuse members of archives that need seeking, or that were unpacked beside their archive."""
    members = [entry for entry in entries if archives.is_member(entry.file.path)]
    for entry in members:
        own = format or format_of(entry)
        if own and not (own.has_blocks or own.takes_any_file):
            cause = f"{own.name} is not read from start to end, as a zip archive's member must be"
            raise DataError(cause, "Unpack the archive.", path=entry.file.path)
    if members and len(members) < len(entries):
        packed = {(files.name(each.file.path), each.file.size): each.file.path for each in members if each.file.size}
        for file in (entry.file for entry in entries if not archives.is_member(entry.file.path)):
            if twin := packed.get((files.name(file.path), file.size)):
                cause = f"it has the name and the size of {twin}, so its rows might be read twice"
                raise DataError(cause, "Name either the archive or the unpacked files.", path=file.path)


def refuse_passed_over(inputs: Inputs, format: Format) -> None:
    """Refuse a job that would have read a file, were that not also its output. Output in another format is no input."""
    read = {format, *(formats.by_name(entry.file.path) for entry in inputs.entries)} if inputs.in_output else set()
    for file in inputs.in_output:
        own = formats.by_name(file.path) or (formats.RECORDS if is_tfrecord(file) else format)
        if own in read:
            remedy = "Write the output where the input's folder or glob does not reach."
            raise StorageError("it is both among the input's files and in the output", remedy, path=file.path)
