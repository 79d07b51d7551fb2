"""Pieces, and how they become shards. A piece is a valid shard of indexed blocks: it is renamed, or cut and joined."""

import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, groupby, pairwise
from operator import attrgetter
from typing import Any

import crc32c
import numpy as np
import pyarrow as pa

from shardmill.arrays import Ints, offsets_from
from shardmill.codec import records
from shardmill.errors import StorageError
from shardmill.formats import compression as deflating
from shardmill.formats.base import Mark
from shardmill.options.writing import Compression
from shardmill.storage import files

# The columns of a block index. A block's checksum is the kind that its stream's trailer takes.
ROWS, SIZE, RAW_SIZE, CHECKSUM = range(4)

MARK_BYTES = 32_000_000


@dataclass(frozen=True, eq=False)
class Piece:
    path: str
    size: int
    crc32c: int
    rows: int
    start: int  # of the first block
    blocks: Ints
    marks: tuple[Mark, ...] = ()
    group: str = ""  # its folder in the dataset
    is_shard: bool = True  # or else only a stretch of its file


class StagedFile:
    """A new file that keeps its own size and checksum. No two attempts at a task share a name."""

    def __init__(self, staging: str) -> None:
        self.path = files.join(staging, f"{uuid.uuid4().hex}.tmp")
        self.size = self.crc32c = 0
        self._stream = files.open_write(self.path)

    @property
    def closed(self) -> bool:
        return bool(self._stream.closed)

    def write(self, data: Any) -> None:
        self.crc32c = crc32c.crc32c(data, self.crc32c)
        with files.reporting(self.path, "write"):
            self.size += self._stream.write(data)

    def close(self, rows: int = 0, start: int = 0, blocks: Iterable[Iterable[int]] = ()) -> Piece:
        with files.reporting(self.path, "write"):
            self._stream.close()
        return Piece(self.path, self.size, self.crc32c, rows, start, np.array(blocks, np.int64).reshape(-1, 4))


def staged_bytes(staging: str, content: bytes) -> Piece:
    file = StagedFile(staging)
    file.write(content)
    return file.close()


class PieceFile:
    def __init__(self, staging: str, compression: Compression, header: bytes) -> None:
        self._file = StagedFile(staging)
        self._compression = compression
        self._trailer = deflating.Trailer(compression)
        self._blocks: list[Any] = []
        self._rows = 0
        self._marks: list[Mark] = []
        self._file.write(deflating.HEADERS[compression])
        if header:
            self.add(*stored_form(records.Block(pa.py_buffer(header), 0), compression))
            self._blocks.clear()
        self._start = self._file.size

    @property
    def size(self) -> int:
        """The size that the file would have if it were closed now."""
        return self._file.size + len(bytes(self._trailer))

    def add(self, stored: Any, entries: list[list[int]]) -> None:
        """Append blocks that are already in their stored form, with an index entry for each."""
        file, last = self._file, self._marks[-1].offset if self._marks else 0
        if self._compression == "none" and file.size - last >= MARK_BYTES:
            self._marks.append(Mark(file.size, self._rows, file.crc32c))
        file.write(stored)
        self._blocks += entries
        for entry in entries:
            self._rows += entry[ROWS]
            self._trailer.add(entry[CHECKSUM], entry[RAW_SIZE])

    def close(self) -> Piece:
        self._file.write(bytes(self._trailer))
        return replace(self._file.close(self._rows, self._start, self._blocks), marks=tuple(self._marks))


def stored_form(block: records.Block, compression: Compression) -> tuple[Any, list[list[int]]]:
    stored = block.data if compression == "none" else deflating.deflate(block.data)
    return stored, [[block.rows, len(stored), block.data.size, deflating.Trailer(compression).checksum(block.data)]]


def by_group(pieces: Iterable[Piece]) -> dict[str, list[Piece]]:
    """The pieces that hold rows, by their folder in the dataset, in the order of those folders."""
    groups: dict[str, list[Piece]] = {}
    for piece in pieces:
        if piece.rows:
            groups.setdefault(piece.group, []).append(piece)
    return {group: groups[group] for group in sorted(groups, key=files.natural_order)}


_COPY_BYTES = 4 << 20


@dataclass(frozen=True, eq=False)
class Span:
    """Consecutive blocks of one piece. A span of one block may take only part of it."""

    path: str
    start: int
    blocks: Ints
    rows: tuple[int, int] | None = None
    unended: int = 0  # bytes to leave off the end


# A shard is a piece as it stands, or spans to copy.
ShardPlan = Piece | list[Span]


def size_of(spans: list[Span]) -> int:
    return sum(int(span.blocks[:, SIZE].sum()) for span in spans)


class _Neighbours:
    """Consecutive pieces, seen as one list of blocks."""

    def __init__(self, pieces: list[Piece]) -> None:
        self._pieces = pieces
        self._firsts = offsets_from(np.array([len(piece.blocks) for piece in pieces], np.int64))

    def column(self, which: int) -> Ints:
        return np.concatenate([np.zeros(0, np.int64), *(piece.blocks[:, which] for piece in self._pieces)])

    def spans(self, first: int, stop: int) -> list[Span]:
        spans = []
        index = int(np.searchsorted(self._firsts, first, "right")) - 1
        while first < stop:
            piece, base = self._pieces[index], int(self._firsts[index])
            blocks = piece.blocks[first - base : stop - base]
            spans.append(Span(piece.path, piece.start + int(piece.blocks[: first - base, SIZE].sum()), blocks))
            first, index = first + len(blocks), index + 1
        return spans

    def plan(self, first: int, stop: int) -> ShardPlan:
        index = int(np.searchsorted(self._firsts, first))
        is_whole = first < stop and self._firsts[index : index + 2].tolist() == [first, stop]
        return self._pieces[index] if is_whole and self._pieces[index].is_shard else self.spans(first, stop)


def by_size(pieces: list[Piece], least: int, most: int, compression: Compression) -> list[ShardPlan]:
    """Pieces in range stay as they are. The others are joined and cut anew, with as few neighbours as will do."""
    overhead = deflating.overhead(compression)
    bounds = least - overhead, most - overhead
    misfits = [not (piece.is_shard and least <= piece.size <= most) for piece in pieces]
    done: list[tuple[int, list[ShardPlan]]] = []  # each with the index of its first piece
    stop = 0
    while stop < len(pieces):
        first, stop, reach = stop, stop + 1, 1
        plans: list[ShardPlan] = [pieces[first]]
        while misfits[first] or reach > 1:
            while stop < len(pieces) and misfits[stop]:
                stop += 1
            neighbours = _Neighbours(pieces[first:stop])
            sizes = neighbours.column(SIZE)
            is_all = first == 0 and stop == len(pieces)
            cuts = cuts_in_range(sizes, *bounds)
            if cuts is None and (is_all or sizes.sum() >= least):
                cuts = cut(sizes, *bounds)
                if not is_all and np.diff(offsets_from(sizes)[cuts]).min() < bounds[0]:
                    cuts = None
            if cuts is not None:
                plans = [neighbours.plan(*pair) for pair in pairwise(cuts.tolist())]
                break
            # Take in neighbours, from each side in turn and twice as many each time.
            for step in range(reach, 2 * reach):
                if done and (step % 2 == 0 or stop == len(pieces)):
                    first = done.pop()[0]
                else:
                    stop = min(stop + 1, len(pieces))
            reach *= 2
        done.append((first, plans))
    return [plan for _, plans in done for plan in plans] or [[]]


def by_count(pieces: list[Piece], count: int) -> list[ShardPlan]:
    """Shards whose numbers of records differ by at most one."""
    neighbours = _Neighbours(pieces)
    ends = offsets_from(neighbours.column(ROWS))
    total = int(ends[-1])
    plans: list[ShardPlan] = []
    for start, stop in pairwise(-(-index * total // count) for index in range(count + 1)):
        first, last = int(np.searchsorted(ends, start)), int(np.searchsorted(ends, stop, "right")) - 1

        def part(block: int, start: int = start, stop: int = stop) -> list[Span]:
            (span,) = neighbours.spans(block, block + 1)
            base = int(ends[block])
            return [Span(span.path, span.start, span.blocks, (max(start - base, 0), min(stop, ends[block + 1]) - base))]

        if start == stop:
            plans.append([])
        elif first > last:
            plans.append(part(last))
        elif (ends[first], ends[last]) == (start, stop):
            plans.append(neighbours.plan(first, last))
        else:
            before = part(first - 1) if ends[first] > start else []
            plans.append([*before, *neighbours.spans(first, last), *(part(last) if ends[last] < stop else [])])
    return plans


def without_ending(pieces: list[Piece], size: int) -> list[Span]:
    """Return spans of all the pieces' blocks, without the last `size` bytes."""
    neighbours = _Neighbours(pieces)
    count = len(neighbours.column(ROWS))
    last = [
        Span(span.path, span.start, span.blocks, unended=size) for span in neighbours.spans(max(count - 1, 0), count)
    ]
    return [*neighbours.spans(0, count - 1), *last] if count else []


def missing_piece(path: str) -> StorageError:
    return StorageError(
        "a worker staged this file, but it is missing or has changed",
        "Give an output that every worker and the driver share, and run one job at a time on it.",
        path=path,
    )


def assemble(
    spans: list[Span], staging: str, compression: Compression, header: bytes, advance: Callable[[int], None]
) -> Piece:
    shard = PieceFile(staging, compression, header)
    for span, stored, entries in read_spans(spans):
        if span.rows or span.unended:
            raw = stored if compression == "none" else pa.py_buffer(deflating.inflate(stored))
            block = records.Block(raw.slice(0, raw.size - span.unended), entries[0][ROWS])
            if span.rows:
                skipped = records.whole_records(raw, span.rows[0]).data.size
                block = records.whole_records(raw.slice(skipped), int(span.rows[1] - span.rows[0]))
            shard.add(*stored_form(block, compression))
        else:
            shard.add(stored, entries)
        advance(stored.size)
    return shard.close()


def read_spans(spans: list[Span]) -> Iterator[tuple[Span, pa.Buffer, list[list[int]]]]:
    """Read the spans' blocks a few at a time, opening a file once for neighbouring spans."""
    for path, neighbours in groupby(spans, attrgetter("path")):
        size = files.size(path)
        if size is None:
            raise missing_piece(path)
        with files.reporting(path, "read"), files.open_read(path) as stream:
            for span in neighbours:
                entries = span.blocks.tolist()
                ends = [0, *accumulate(entry[SIZE] for entry in entries)]
                if size < span.start + ends[-1]:
                    raise missing_piece(path)
                stream.seek(span.start)
                reads = 1 + ends[-1] // _COPY_BYTES
                cuts = even_cuts(span.blocks[:, SIZE], reads) if reads > 1 else (0, len(entries))
                for first, stop in pairwise(cuts):
                    yield span, stream.read_buffer(ends[stop] - ends[first]), entries[first:stop]


def even_cuts(sizes: Ints, count: int) -> Ints:
    """Return the indices, from 0 to the end, that cut the sizes into about `count` equal, non-empty parts."""
    ends = offsets_from(sizes)
    ideal = ends[-1] * (np.arange(1, count) / count)
    after = np.clip(np.searchsorted(ends, ideal), 1, len(sizes))
    nearest = after - (ideal - ends[after - 1] < ends[after] - ideal)
    return np.unique(np.concatenate([[0], nearest, [len(sizes)]]))


def cuts_in_range(sizes: Ints, least: int, most: int) -> Ints | None:
    """Even cuts with every part in range, or None where there are none."""
    ends = offsets_from(sizes)
    total, middle = int(ends[-1]), (least + most) / 2
    fewest = max(1, -(-total // most))
    nearest = max(fewest, round(total / middle))
    counts = [count for count in range(nearest - 2, nearest + 3) if fewest <= count <= total // max(least, 1)]
    # An even count keeps two cores busy to the end.
    for count in sorted(counts, key=lambda count: (count % 2 and count > 1, abs(total / count - middle))):
        parts = np.diff(ends[cuts := even_cuts(sizes, count)])
        if least <= parts.min() and parts.max() <= most:
            return cuts
    return None


def best_cuts(sizes: Ints, least: int, most: int) -> Ints:
    """Return the cuts whose parts fall least short of the range. Only a single size can make a part exceed `most`."""
    ends = offsets_from(sizes)
    firsts = np.minimum(np.searchsorted(ends, ends - most), np.arange(len(ends)) - 1).tolist()
    costs, previous = np.zeros(len(ends)), np.zeros(len(ends), np.int64)
    for stop in range(1, len(ends)):
        first = firsts[stop]
        parts = ends[stop] - ends[first:stop]
        shortfall = np.maximum(1 - parts / max(least, 1), 0)
        unevenness = (np.minimum(parts / most, 1) - (least + most) / 2 / most) ** 2
        totals = costs[first:stop] + unevenness + (shortfall > 0) * (1e4 + 1e9 * shortfall**2)
        previous[stop] = first + totals.argmin()
        costs[stop] = totals.min()
    cuts = [len(sizes)]
    while cuts[-1]:
        cuts.append(int(previous[cuts[-1]]))
    return np.array(cuts[::-1])


def cut(sizes: Ints, least: int, most: int) -> Ints:
    if sizes.sum() <= most:
        return np.array([0, len(sizes)])
    cuts = cuts_in_range(sizes, least, most)
    return best_cuts(sizes, least, most) if cuts is None else cuts
