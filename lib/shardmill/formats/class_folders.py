"""What the folders above whole files say about them: their splits and their classes."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from shardmill.errors import listing

_SPLIT = re.compile(r"(train(ing)?|val(id(ation)?)?|dev|eval|test(ing)?)[0-9]*", re.IGNORECASE)

Parts = tuple[str, ...]


@dataclass(frozen=True)
class FolderTree:
    """Its keys are folders, as paths below what was named."""

    splits: dict[str, str]
    class_names: dict[str, str]
    classes: tuple[str, ...]  # a label is a place in these
    doubt: tuple[str, str] | None = None  # why it can give no labels, and the remedy

    @classmethod
    def of(cls, folders: Iterable[str], known: Sequence[str] = ()) -> "FolderTree":
        """`known` has the classes of the dataset whose labels these must be."""
        # A `column=value` folder gives a column of its own.
        parts = {each: tuple(part for part in each.split("/") if part and "=" not in part[1:]) for each in folders}
        splits = {}
        if (level := _split_level(parts.values(), known)) is not None:
            splits = {each: own[level] for each, own in parts.items() if own[level:] and _SPLIT.fullmatch(own[level])}
            parts = {each: own[level + 1 :] for each, own in parts.items()}
        levels = _levels(parts.values())
        chosen = [index for index, names in enumerate(levels) if known and names.issubset(known)]
        chosen = chosen or [index for index, names in enumerate(levels) if len(names) > 1] or [max(len(levels) - 1, 0)]
        names = {each: own[chosen[0]] for each, own in parts.items() if own[chosen[0] :]}
        classes = tuple(known or sorted(set(names.values())))
        return cls(splits, names, classes, _doubt([levels[each] for each in chosen if levels], splits, names, classes))


def _levels(folders: Collection[Parts]) -> list[set[str]]:
    return [{own[level] for own in folders if own[level:]} for level in range(max(map(len, folders), default=0))]


def _split_level(folders: Collection[Parts], known: Sequence[str]) -> int | None:
    """How deep the splits' folders lie. Only folders that hold everything may be above them."""
    levels = _levels(folders)
    for level, names in enumerate(levels):
        if names.issubset(known) and level == len(levels) - 1:
            return None
        count = sum(bool(_SPLIT.fullmatch(name)) for name in names)
        if count > 1 or count == len(names):  # `train` beside `bus` and `car` is a class
            return level
        if len(names) > 1:
            return None
    return None


def _doubt(
    candidates: list[set[str]], splits: dict[str, str], names: dict[str, str], classes: Parts
) -> tuple[str, str] | None:
    without = "give a --schema that leaves out label and label_name."
    if len(candidates) > 1:
        outer, inner = (listing(sorted(each), 3) for each in candidates[:2])
        cause = f"the classes could be the folders {outer}, or the folders {inner} inside them"
        return cause, f"Name the folder that holds the class folders, or {without}"
    if new := sorted(set(names.values()).difference(classes)):
        cause = f"the dataset has no class {listing(new, 3)}, and a new class would shift its labels"
        return cause, "Leave those folders out, or write the dataset again from all its images."
    by_split: dict[str, set[str]] = {}
    for folder, split in splits.items():
        if folder in names:
            by_split.setdefault(split, set()).add(names[folder])
    for split, own in by_split.items():
        others = {name for other, theirs in by_split.items() if other != split for name in theirs}
        if len(own) == 1 and len(others) > 1 and own.isdisjoint(others):
            cause = f"{split!r} has only the folder {listing(own)}, which is a class in no other split"
            return (
                cause,
                f"Move its files into class folders, or up into {split!r} to leave them unlabelled, or {without}",
            )
    return None
