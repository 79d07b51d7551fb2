import gzip
import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Padding, Tokenizer, Truncation, decoders, models, processors

import shardmill
from shardmill.errors import DataError, SchemaError, UsageError
from shardmill.formats.base import ReadSettings
from shardmill.formats.text import ParagraphReader
from shardmill.options.reading import ParseOptions
from shardmill.storage import files

END = 256


def columns(path, **options):
    return shardmill.read(path, **options).read_all().to_pydict()


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """A token for each byte. Like many that are saved, it would cut and pad its texts."""
    shown = [byte for byte in range(256) if 33 <= byte <= 126 or (byte > 160 and byte != 173)]
    alphabet = [*map(chr, shown), *map(chr, range(256, 512 - len(shown)))]
    made = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, [], byte_level=True))
    made.add_special_tokens(["<|endoftext|>", "<s>"])
    made.post_processor = processors.TemplateProcessing(single=[{"ids": [END + 1]}, {"seq": "A"}])
    made.decoder, made.truncation, made.padding = decoders.ByteLevel(), Truncation(4), Padding()
    made.save(path := str(tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"))
    return path


def documents(found, tokenizer):
    tokens = np.array(found["tokens"]).ravel()[np.array(found["segment_ids"]).ravel() > 0]
    decode = Tokenizer.from_file(tokenizer).compile().decode
    return [decode(part[:-1].tolist()) for part in np.split(tokens, np.flatnonzero(tokens == END) + 1)[:-1]]


@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").encode(),
    ],
)
def test_paragraphs(saved, save):
    content = save("\n\nOne\n  two \n \t\n\nThree\n\nä")
    for source in saved("a.txt", content), saved("a.txt.gz", gzip.compress(content)):
        assert columns(source, text_unit="paragraph") == {"text": ["One\n  two ", "Three", "ä"]}


@settings(max_examples=60)
@given(st.lists(st.sampled_from(["", "", " ", "a", " b c", "\r"]), max_size=12), st.integers(1, 9))
def test_paragraphs_do_not_depend_on_where_a_file_is_cut(tmp_path_factory, lines, section_bytes):
    (path := tmp_path_factory.mktemp("cut") / "a.txt").write_bytes("\n".join([*lines, "z"]).encode())
    reader, schema = (
        ParagraphReader(ReadSettings(ParseOptions(), section_bytes)),
        shardmill.Schema.of({"text": "string"}),
    )
    splits = reader.sections(files.described(str(path)))
    found = [
        text for split in splits for chunk in reader.read([split], schema) for text in chunk.data["text"].to_pylist()
    ]
    assert found == re.findall(r".+(?:\n.+)*", "\n".join(line if line.strip() else "" for line in [*lines, "z"]))


def test_a_bad_paragraph_is_named_and_set_aside_whole(saved, tmp_path):
    source = saved("a.txt", b"one\n\ntwo\nb\xe4d\n\nthree\n")
    with pytest.raises(DataError, match=r"a\.txt, line 4"):
        shardmill.convert(source, tmp_path / "out", text_unit="paragraph")
    shardmill.convert(source, tmp_path / "out", text_unit="paragraph", on_bad_rows="quarantine")
    assert columns(tmp_path / "out") == {"text": ["one", "three"]}


def test_whole_files_with_their_names(saved, tmp_path):
    (
        saved("in/a.txt", "\ufeffone\r\n\r\ntwo\n"),
        saved("in/b/empty.txt", ""),
        saved("in/c.txt.gz", gzip.compress(b"x\ry")),
    )
    shardmill.convert(tmp_path / "in", tmp_path / "out", text_unit="file", source_field="file")
    assert columns(tmp_path / "out") == {
        "text": ["one\r\n\r\ntwo\n", "", "x\ry"],
        "file": ["a.txt", "b/empty.txt", "c.txt.gz"],
    }


def test_any_input_can_name_its_files(saved):
    source = saved("007.csv", "id\n1\n")
    assert columns(source, source_field="from") == {"id": [1], "from": ["007.csv"]}
    with pytest.raises(UsageError, match="already has this column"):
        columns(source, source_field="id")
    with pytest.raises(UsageError, match="`text_unit`: it is for text"):
        columns(source, text_unit="file")


def test_tokens_are_neither_cut_nor_padded_and_text_stays_text(tmp_path, tokenizer):
    texts = ["a", None, "", "a longer text, with <|endoftext|> in it"]
    manifest = shardmill.write({"n": range(4), "body": texts}, tmp_path, tokenizer=tokenizer, text_field="body")
    found, decode = columns(tmp_path), Tokenizer.from_file(str(tmp_path / "_tokenizer.json")).compile().decode
    assert (list(found), [ids and decode(ids) for ids in found["tokens"]]) == (["n", "tokens"], texts)
    assert [ids and ids[0] for ids in found["tokens"]] == [END + 1, None, END + 1, END + 1]
    assert manifest.steps[0]["tokens"] == 3 + len("".join(filter(None, texts)))


def test_windows_mark_their_documents_and_their_padding(tmp_path, tokenizer):
    manifest = shardmill.write({"text": ["ab", "", None, "cdefgh"]}, tmp_path, tokenizer=tokenizer, sequence_length=4)
    found = columns(tmp_path)
    assert found["segment_ids"] == [[1, 1, 1, 2], [1, 1, 1, 1], [1, 1, 1, 0]]
    assert documents(found, tokenizer) == ["ab", "", "cdefgh"]
    assert {name: manifest.steps[1][name] for name in ("rows_in", "rows_out", "padding")} == {
        "rows_in": 4,
        "rows_out": 3,
        "padding": 1,
    }
    manifest = shardmill.write(
        {"text": ["abcde"]}, tmp_path, tokenizer=tokenizer, sequence_length=4, drop_remainder=True, mode="overwrite"
    )
    assert (manifest.records, manifest.steps[1]["tokens_dropped"]) == (1, 2)


@pytest.mark.parametrize("to", ["tfrecord", "parquet"])
def test_no_token_is_lost_between_tasks_or_moves_between_splits(tmp_path, saved, tokenizer, to):
    rng = np.random.default_rng(0)
    lines = [f"{n} " + "é" * size for n, size in enumerate(rng.integers(0, 90, 1500))]
    options = {"split": "train=0.7,test=0.3", "shard_size": "20kB-40kB", "to": to}
    shardmill.convert(source := saved("in.txt", "\n".join(lines)), tmp_path / "plain", **options)
    manifest = shardmill.convert(source, tmp_path / "out", tokenizer=tokenizer, sequence_length=64, **options)
    assert len(manifest.shards) > 4
    for split in "train", "test":
        assert documents(columns(tmp_path / "out" / split), tokenizer) == columns(tmp_path / "plain" / split)["text"]


def test_the_engines_give_the_same_windows(tmp_path, saved, tokenizer, engine):
    source = saved("in.txt", "\n".join(f"line {n}" for n in range(4000)))
    options = {"tokenizer": tokenizer, "sequence_length": 32, "shuffle": True, "shard_size": "40kB-80kB"}
    shardmill.convert(source, tmp_path / "one", workers=1, **options)
    shardmill.convert(source, tmp_path / "out", engine=engine, **options)
    assert columns(tmp_path / "out") == columns(tmp_path / "one")


def test_mistakes(tmp_path, saved, tokenizer):
    source, out = saved("in.txt", "a\n"), tmp_path / "out"
    with pytest.raises(UsageError, match="could not be loaded"):
        shardmill.convert(source, out, tokenizer=saved("bad.json", "{}"))
    with pytest.raises(UsageError, match="no token '<end>'"):
        shardmill.convert(source, out, tokenizer=tokenizer, sequence_length=4, end_of_text="<end>")
    with pytest.raises(SchemaError, match="`text_field`"):
        shardmill.write({"body": ["a"]}, out, tokenizer=tokenizer)
    shardmill.convert(source, out, tokenizer=tokenizer, sequence_length=4)
    shardmill.convert(saved("more.txt", "a\n"), out, mode="append")
    other = json.loads((out / "_tokenizer.json").read_text()) | {"post_processor": None}
    with pytest.raises(SchemaError, match="another tokenizer"):
        shardmill.convert(
            saved("last.txt", "a\n"),
            out,
            tokenizer=saved("other.json", json.dumps(other)),
            sequence_length=4,
            mode="append",
        )
    assert documents(columns(out), tokenizer) == ["a", "a"]
