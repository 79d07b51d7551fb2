"""What lets the same command go on where it died.

A job's options name its staging folder. Each finished task leaves a receipt there, named after all that its
result depends on, so a receipt of other inputs is never found.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from shardmill.dataset.inputs import discover
from shardmill.dataset.ledger import json_parts
from shardmill.dataset.manifest import FORMAT_VERSION, checked_inside
from shardmill.dataset.pieces import Piece
from shardmill.errors import DataError, SchemaError, ShardmillError, StorageError, StorageFailedError, UsageError
from shardmill.formats.base import Mark
from shardmill.job.spec import JobSpec
from shardmill.schema.model import Schema
from shardmill.storage import files

# These change no byte of the output.
_INCIDENTAL = {"workers", "engine", "engine_args", "temp_dir", "min_rows", "drop_other_partitions"}
_SUFFIX = ".receipt"


class Receipt(NamedTuple):
    pieces: list[Piece]
    companion_share: float = 0  # of the first records' bytes
    quarantine: Piece | None = None
    first_bad_row: str = ""
    counts: Mapping[str, int] = {}  # of the row steps
    rows_read: int = 0
    partitions: Mapping[str, list[str]] = {}  # that each input file's rows went to
    was_resumed: bool = False


def digest(*parts: Any) -> str:
    summed = hashlib.sha256()
    for text in json_parts(parts, _plain):
        summed.update(text.encode())
    return summed.hexdigest()[:24]


def _plain(value: Any) -> Any:
    if isinstance(value, Schema):
        return value.to_dict()
    return value.tolist() if isinstance(value, np.ndarray) else repr(value)


def job_key(spec: JobSpec) -> str:
    options = {name: value for name, value in spec if name not in _INCIDENTAL}
    return digest(FORMAT_VERSION, options)


def fingerprint(inputs: Iterable[files.File]) -> str:
    return digest(sorted(file for file in inputs if file.size))


def inputs_now(spec: JobSpec) -> str:
    found = discover(spec.input, spec.output, spec.input_manifest, checks_sizes=False, format_name=spec.input_format)
    return fingerprint(entry.file for entry in found.entries)


def is_passing(error: BaseException) -> bool:
    """Whether the same command could succeed: the fault is not in the data, the options or the output."""
    lasting = UsageError, SchemaError, DataError, StorageError
    return isinstance(error, StorageFailedError) or not isinstance(error, lasting)


def may_have_receipts(folder: str) -> bool:
    try:
        return any(file.path.endswith(_SUFFIX) for file in files.children(folder)[0])
    except ShardmillError:
        return True


@dataclass(frozen=True)
class Receipts:
    """Saves and loads a job's receipts. They are JSON, since no stored file is ever unpickled."""

    folder: str
    basis: str  # a digest of what all the tasks share
    are_there: bool

    @classmethod
    def of(cls, folder: str, *shared: Any) -> "Receipts":
        return cls(folder, digest(*shared), may_have_receipts(folder))

    def _path(self, task: Any) -> str:
        return files.join(self.folder, digest(self.basis, task) + _SUFFIX)

    def found(self, task: Any) -> Receipt | None:
        """Return the saved receipt for `task`, a description that JSON can hold."""
        path = self._path(task)
        return self._loaded(files.read_bytes(path)) if self.are_there and files.size(path) is not None else None

    def recalled(self, task: Any, work: Callable[[], Receipt]) -> Receipt:
        """Return the saved receipt, or do the work and save one."""
        if receipt := self.found(task):
            return receipt
        receipt = work()
        content = receipt._asdict() | {
            "pieces": list(map(self._saved_piece, receipt.pieces)),
            "quarantine": receipt.quarantine and self._saved_piece(receipt.quarantine),
        }
        files.put(self._path(task), json.dumps(content).encode())
        return receipt

    def _saved_piece(self, piece: Piece) -> dict[str, Any]:
        return vars(piece) | {"path": files.relative(piece.path, self.folder), "blocks": piece.blocks.tolist()}

    def _loaded_piece(self, saved: dict[str, Any]) -> Piece:
        piece = Piece(**saved)
        return replace(
            piece,
            path=files.join(self.folder, checked_inside(piece.path)),
            blocks=np.array(piece.blocks, np.int64).reshape(-1, 4),
            marks=tuple(Mark(*mark) for mark in piece.marks),
            group=piece.group and checked_inside(piece.group.rstrip("/")) and piece.group,
        )

    def _loaded(self, content: bytes) -> Receipt | None:
        """Parse a saved receipt, or return None if it was cut short or its files are gone."""
        try:
            saved = Receipt(**json.loads(content))
            pieces = [self._loaded_piece(each) for each in saved.pieces]  # type: ignore[arg-type]
            quarantine = saved.quarantine and self._loaded_piece(saved.quarantine)  # type: ignore[arg-type]
        except (ValueError, TypeError, AttributeError, RecursionError):
            return None
        ends = {piece.path: piece.size + piece.start * (not piece.is_shard) for piece in (*pieces, quarantine) if piece}
        if any(files.size(path) != end for path, end in ends.items()):
            return None
        return saved._replace(pieces=pieces, quarantine=quarantine, was_resumed=True)
