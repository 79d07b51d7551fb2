"""The decoder on bytes that others wrote, or that nobody should have."""

import ctypes
import mmap
import os
import random
import struct
from contextlib import suppress

import pyarrow as pa
import pytest
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from oracles import example, feature_lists_of, features_of, field, framed, protos, unframed, varint
from shardmill import DataError, Schema
from shardmill.codec import Codec
from shardmill.codec.inference import Surveyor
from shardmill.codec.records import whole_records

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 4000))


def ints(*runs):
    return field(3, b"".join(runs))


def packed(*values):
    return field(1, b"".join(map(varint, values)))


def loose(*values):
    return b"".join(b"\x08" + varint(value) for value in values)


def entry(feature, key=b"x"):
    return field(1, field(1, key) + field(2, feature))


def record(*entries):
    return field(1, b"".join(entries))


FLOATS = field(2, field(1, struct.pack("<f", 1.5)))
UNKNOWN = b"\x78\x01" + field(9, b"abc") + b"\x7d1234" + b"\x7912345678"
VARIATIONS = {
    "unpacked": (record(entry(ints(loose(1, -2)))), [1, -2]),
    "several packed runs": (record(entry(ints(packed(1), packed(2, 3)))), [1, 2, 3]),
    "packed then unpacked": (record(entry(ints(packed(1), loose(2)))), [1, 2]),
    "unpacked then packed": (record(entry(ints(loose(1), packed(2)))), [1, 2]),
    "same kind twice": (record(entry(ints(packed(1)) + ints(packed(2)))), [1, 2]),
    "two kinds": (record(entry(ints(packed(9)) + FLOATS + ints(packed(1)))), [1]),
    "duplicate key": (record(entry(ints(packed(8, 9))), entry(ints(packed(1)))), [1]),
    "duplicate key of another kind": (record(entry(FLOATS), entry(ints(packed(1)))), [1]),
    "concatenated": (record(entry(ints(packed(9)))) + record(entry(ints(packed(1)))), [1]),
    "duplicate key without a kind": (record(entry(ints(packed(1))), entry(b"")), None),
    "value before key": (record(field(1, field(2, ints(packed(1))) + field(1, b"x"))), [1]),
    "value twice": (record(field(1, field(1, b"x") + field(2, ints(packed(1))) + field(2, ints(packed(2))))), [1, 2]),
    "no value": (record(field(1, field(1, b"x"))), None),
    "unknown in Example": (UNKNOWN + record(entry(ints(packed(1)))), [1]),
    "group in Example": (b"\x7b\x08\x01\x7c" + record(entry(ints(packed(1)))), [1]),
    "unknown in Features": (record(UNKNOWN, entry(ints(packed(1)))), [1]),
    "unknown in Feature": (record(entry(UNKNOWN + ints(UNKNOWN, packed(1)))), [1]),
    "unknown in entry": (record(field(1, field(1, b"x") + field(2, ints(packed(1))) + UNKNOWN)), None),
    "padded length": (record(entry(b"\x1a\x83\x80\x80\x80\x00" + packed(1))), [1]),
    "no features": (b"", None),
}


def inferred(*payloads):
    surveyor = Surveyor()
    surveyor.add(whole_records(pa.py_buffer(framed(*payloads))))
    return surveyor.facts("file").schema()


@pytest.mark.parametrize("name", VARIATIONS)
def test_wire_variations_read_as_protobuf_reads_them(name):
    payload, expected = VARIATIONS[name]
    assert features_of(payload).get("x") == expected
    payloads = [payload, example({"x": [5]}), payload, b"", example({"padding": [b"." * 99]})]
    as_lists = Codec(Schema.of({"x": "list<int64>"})).decode(framed(*payloads))
    assert as_lists["x"].to_pylist() == [expected, [5], expected, None, None]
    is_list = expected is not None and len(expected) > 1
    found = Codec(inferred(*payloads)).decode(framed(*payloads))["x"].to_pylist()
    assert found == [value if is_list or value is None else value[0] for value in as_lists["x"].to_pylist()]


def test_unlike_protobuf_we_match_only_the_outermost_end_of_an_unknown_group():
    payload = b"\x7b\x73\x6c\x7c" + example({"x": [1]})  # inside group 15, group 14 ends as if it were 13
    with pytest.raises(DecodeError):
        features_of(payload)
    assert Codec(Schema.of({"x": "int64"})).decode(framed(payload)).to_pydict() == {"x": [1]}


def test_unpacked_floats():
    payload = record(entry(field(2, b"\x0d" + struct.pack("<f", 1.5) + b"\x0d" + struct.pack("<f", 2))))
    assert Codec(inferred(payload)).decode(framed(payload)).to_pydict() == {"x": [[1.5, 2.0]]}


def test_all_three_spellings_of_null():
    payloads = [example({}), example({"x": None}), example({"x": ("int64_list", [])}), example({"x": [1]})]
    assert inferred(*payloads) == Schema.of({"x": "int64"})
    assert Codec(inferred(*payloads)).decode(framed(*payloads))["x"].to_pylist() == [None, None, None, 1]


def test_an_always_empty_list_keeps_its_kind():
    payloads = [example({"x": ("float_list", []), "h": [2.5]})] * 2
    assert Codec(inferred(*payloads)).decode(framed(*payloads)).to_pydict() == {"h": [2.5, 2.5], "x": [[], []]}
    assert inferred(*payloads).features["x"].type == "float32"


def test_inference_takes_thousands_of_keys():
    payload = example({f"{'long name ' * 9}{index}": [index] for index in range(3000)})
    assert len(inferred(payload, payload).features) == 3000


@pytest.mark.parametrize(
    ("type_", "payload", "message"),
    [
        ("int64", example({"x": [1, 2]}), "several values"),
        ("int32", example({"x": [2**31]}), "2147483648 is not a valid int32"),
        ("int64", example({"x": [1.5]}), "holds float_list where its type takes int64_list"),
        ("string", example({"x": [b"\xff"]}), "not UTF-8"),
        ("list<string>", example({"x": [b"\xc3", b"\xa4"]}), "not UTF-8"),
        ("fixed_list<int64, 3>", example({"x": [1, 2]}), "2 values where the shape takes 3"),
        ("list<list<int64>>", example({"x": [1], "x#lengths1": [2**62] * 4 + [1]}), "do not add up"),
        ("list<int64>", example({"x": [1], "x#nulls1": [0, 1]}), "another length"),
        ("int64", record(entry(b"", key=b"\xff")), "a key is not UTF-8"),
        ("int64", b"\x08\x01", 'record_type="bytes"'),
        ("int64", b"not a proto", 'record_type="bytes"'),
    ],
)
def test_records_that_do_not_fit_are_refused(type_, payload, message):
    with pytest.raises(DataError, match=f"row 2.*{message}"):
        Codec(Schema.of({"x": type_})).decode(framed(b"", payload))


def test_every_flipped_bit_and_every_cut_is_caught():
    codec, data = Codec(Schema.of({"x": "int64"})), framed(example({"x": [1]}))
    damaged = [(int.from_bytes(data) ^ 1 << bit).to_bytes(len(data)) for bit in range(8 * len(data))]
    for each in damaged + [data[:cut] for cut in range(1, len(data))]:
        with pytest.raises(DataError, match=r"checksum|cut short"):
            codec.decode(each)


class Fenced:
    """Memory between two unreadable pages, so that one byte read out of bounds kills the process."""

    def __init__(self):
        self._memory = mmap.mmap(-1, 6 * mmap.PAGESIZE)
        start = pa.py_buffer(self._memory).address
        for page in (0, 5):
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(start + page * mmap.PAGESIZE), mmap.PAGESIZE, 0) == 0

    def holding(self, data, at_end):
        start = 5 * mmap.PAGESIZE - len(data) if at_end else mmap.PAGESIZE
        self._memory[start : start + len(data)] = data
        return pa.py_buffer(self._memory).slice(start, len(data))


def mutated(payload, rng):
    data = bytearray(payload)
    for _ in range(rng.choice([0, 1, 1, 1, 2, 5])):
        at = rng.randrange(len(data) + 1)
        other = rng.randrange(len(data) + 1)
        new = rng.choice(
            [
                rng.randbytes(1),
                bytes([rng.choice(b"\x00\x01\x08\x0a\x12\x1a\x7f\x80\xff")]),
                data[other : other + 9],
                b"",
            ]
        )
        data[at : at + rng.choice([0, 1, 1, 1, 3])] = new
    return bytes(data)


READ_KINDS = {"x": (3, "int64_list"), "s": (1, "bytes_list")}


def delimited(message, *numbers):
    """The (number, content) of a message's length-delimited fields with these numbers, as protobuf finds them."""
    fields = UnknownFieldSet(Empty.FromString(message))
    return [(each.field_number, each.data) for each in fields if each.wire_type == 2 and each.field_number in numbers]


def entries_of(payload, *maps):
    """The key and the values of each map entry. Protobuf leaves out an entry that has any other field."""
    for content in (content for _, map_ in delimited(payload, *maps) for _, content in delimited(map_, 1)):
        if len(delimited(content, 1, 2)) == len(UnknownFieldSet(Empty.FromString(content))):
            yield dict(delimited(content, 1)).get(1, b""), [value for _, value in delimited(content, 2)]


def without_skipped_parts(payload):
    """The record without what the decoder never opens: other keys' values, and the content of other kinds' lists."""
    kept = []
    for key, values in entries_of(payload, 1):
        if key.decode() in READ_KINDS:
            own, _ = READ_KINDS[key.decode()]
            lists = [each for value in values for each in delimited(value, 1, 2, 3)]
            kept.append(entry(b"".join(field(kind, content * (kind == own)) for kind, content in lists), key))
    return record(*kept)


def is_another_message(payload):
    """Whether it has fields but none of an Example's, or has a key that is itself an entry and has no value."""
    wraps_examples = any(key.startswith(b"\n") and not values for key, values in entries_of(payload, 1, 2))
    return wraps_examples or (payload and not delimited(payload, 1, 2))


@pytest.mark.filterwarnings("ignore:These records")
def test_damaged_examples_read_as_protobuf_reads_them_or_are_refused():
    rng, fenced = random.Random(5), Fenced()
    codec = Codec(Schema.of({"x": "list<int64>", "s": "list<binary>"}))
    seeds = [payload for payload, _ in VARIATIONS.values()]
    seeds += [
        example({"x": [rng.getrandbits(64) - 2**63 >> rng.randrange(64) for _ in range(n)], "s": [b"ab", b""]})
        for n in (1, 9, 70)
    ]
    agreed = 0
    for round_ in range(ROUNDS):
        payloads = [mutated(rng.choice(seeds), rng), *[example({"p": [b"." * 99]})] * (round_ % 3 == 0)]
        try:
            feature_lists_of(payloads[0])
            expected = features_of(payloads[0])
        except DecodeError:
            expected = None
        try:
            found = codec.decode(fenced.holding(framed(*payloads), round_ % 2)).to_pylist()[0]
        except DataError as error:
            # We refuse what protobuf takes in two cases: a list of the wrong kind, and a message that is no Example.
            if expected is not None and error.column:
                kind = protos().Example.FromString(payloads[0]).features.feature[error.column].WhichOneof("kind")
                assert kind != READ_KINDS[error.column][1] and f"the record holds {kind} " in str(error), payloads[0]
            elif expected is not None:
                assert "some other message" in str(error) and is_another_message(payloads[0]), payloads[0]
            continue
        if expected is None:  # we take what protobuf refuses only if the damage is in a part that we skip
            expected = features_of(without_skipped_parts(payloads[0]))
        assert found == {key: expected.get(key) for key in READ_KINDS}, payloads[0]
        agreed += 1
    assert agreed > ROUNDS // 10


@pytest.mark.filterwarnings("ignore:These records")
def test_no_damage_makes_the_decoder_or_the_survey_leave_its_buffer():
    rng, fenced = random.Random(6), Fenced()
    row = {
        "i": 300, "s": "text" * 9, "ü": "ü" * 70, "f": 0.1 + 0.2, "n": [[1.5, None], None],
        "v": list(range(0, 9000, 99)), "t": {"u": ["a", None], "w": {"z": None}},
    }  # fmt: skip
    table = pa.Table.from_pylist([row, {"i": 1}, {"s": ""}, {"f": 1.0}, {"ü": "üüüüü"}])
    codecs = [Codec(Schema.from_arrow(table.schema, record)) for record in ("sequence_example", "example")]
    seeds = [(codec, payload) for codec in codecs for payload in unframed(codec.encode(table))]
    decoded = 0
    for round_ in range(ROUNDS):
        codec, payload = rng.choice(seeds)
        buffer = fenced.holding(framed(*(mutated(payload, rng) for _ in range(rng.choice([1, 1, 2])))), round_ % 2)
        with suppress(DataError):
            Surveyor().add(whole_records(buffer))
        with suppress(DataError):
            codec.decode(buffer).validate(full=True)
            decoded += 1
    assert ROUNDS // 20 < decoded < ROUNDS
