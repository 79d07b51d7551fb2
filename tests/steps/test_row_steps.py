import json
import sqlite3
from collections import Counter
from datetime import date
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardmill
from oracles import features_of, payloads_in, shards
from shardmill.errors import DataError, SchemaError, UsageError

PEOPLE = pa.table(
    {
        "id": range(5),
        "age": pa.array([17, 18, None, 70, -1], pa.int8()),
        "home city": pa.array(["Oslo", "O'Fallon", "Rome", None, "007"]).dictionary_encode(),
        "score": pa.array([0.1, np.nan, -0.0, None, 2], pa.float32()),
        "day": [date(2027, 1, n) for n in range(1, 6)],
        "paid": [True, False, None, True, False],
        "money": pa.array(map(Decimal, ["1.10", "2", "3", "4", "5"]), pa.decimal128(4, 2)),
        "big": pa.array([2**64 - 1, 2**53 + 1, 2**53, 0, 1], pa.uint64()),
        "tags": [["a"], None, [], ["b"], ["c"]],
    }
)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def columns(path, **options):
    return shardmill.read(path, **options).read_all().to_pydict()


def step(manifest, name):
    return next(each for each in manifest.steps if each["step"] == name)


@pytest.mark.parametrize(
    ("condition", "ids"),
    [
        ("age >= 18", [1, 3]),
        ("18 <= age AND age < 1000", [1, 3]),
        ("age > 17.5 or age = -1.0", [1, 3, 4]),
        ("age != 18", [0, 3, 4]),
        ("not age in (17, 18, 300, 0.5)", [3, 4]),
        ("age is null or `home city` is None", [2, 3]),
        ("""`home city` in ['O''Fallon', "007"]""", [1, 4]),
        ("`home city` not in ('Oslo') and tags is not null", [2, 4]),
        ("score == 0.1 or score in (0)", [0, 2]),
        ("day >= '2027-01-04'", [3, 4]),
        ("paid", [0, 3]),
        ("not paid or paid = true and id = 3", [1, 3, 4]),
        ("money = 1.1 or money > 4.999", [0, 4]),
        ("big > 9007199254740992", [0, 1]),
        ("big > age", [0, 1, 4]),
        ("id > 99", []),
    ],
)
def test_conditions(out, condition, ids):
    manifest = shardmill.write(PEOPLE, out, where=condition)
    assert columns(out)["id"] == ids
    assert (manifest.filtered, step(manifest, "where")["rows_in"]) == (5 - len(ids), 5)


_SIMPLE = st.builds(
    "{} {}".format,
    st.sampled_from("ab"),
    st.sampled_from(["is null", "is not null", "in (0, 2)", "not in (1)", "< b", "= 1", "<> 1", ">= 0.5", "<= a"]),
)


@settings(max_examples=40)
@given(
    st.recursive(
        _SIMPLE,
        lambda inner: st.builds(str.format, st.sampled_from(["not {}", "({})", "{} and {}", "{} or {}"]), inner, inner),
    )
)
def test_conditions_mean_what_they_do_in_sqlite(tmp_path_factory, condition):
    rows = [(4 * i + j, a, b) for i, a in enumerate([0, 1, 2, None]) for j, b in enumerate([0, 1, 2, None])]
    database = sqlite3.connect(":memory:")
    database.execute("create table t (id, a, b)")
    database.executemany("insert into t values (?, ?, ?)", rows)
    shardmill.write(
        pa.table(list(zip(*rows, strict=True)), ["id", "a", "b"]),
        out := tmp_path_factory.mktemp("where"),
        where=condition,
    )
    assert columns(out)["id"] == [id_ for (id_,) in database.execute(f"select id from t where {condition}")]


@pytest.mark.parametrize(
    ("condition", "error", "message"),
    [
        ("__import__('os').system('true')", UsageError, "expected and, or, or the end"),
        ("age = null", UsageError, "expected a column or a value at 'null'"),
        ("age > ", UsageError, "at the end"),
        ("1 = 1", UsageError, "expected a column"),
        ("`home city` = 'open", UsageError, "closed quote"),
        ("(" * 500 + "paid", UsageError, "nests more than"),
        ("agee > 1", SchemaError, "Did you mean 'age'"),
        ("`home city` = Oslo", SchemaError, "column 'Oslo'"),
        ("`home city` = 007", SchemaError, "needs quotes"),
        ("day > '2027-02-31'", SchemaError, "column 'day'.*2027-02-31"),
        ("age = 'NA'", SchemaError, "column 'age'"),
        ("tags = 'a'", SchemaError, "only be tested for null"),
        ("day > age", SchemaError, "cannot compare"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_wrong_condition(out, condition, error, message):
    with pytest.raises(error, match=message):
        shardmill.write(PEOPLE, out, where=condition)
    assert not out.exists()


def test_a_filter_comes_before_required_and_fill_and_keeps_row_numbers(out, saved):
    features = {"n": {"type": "int64", "derive": "row_number"}, "x": {"type": "int8", "required": True, "from": "X"}}
    source = saved("in.csv", "X,keep\n1,1\n,1\n3,0\n4,1\n")
    shardmill.convert(source, out, schema={"features": features}, where="x is not null and keep = 1")
    assert list(map(features_of, payloads_in(out))) == [{"n": [0], "x": [1]}, {"n": [3], "x": [4]}]


def test_stored_row_numbers_are_not_derived_again(tmp_path):
    schema = {"features": {"n": {"type": "int64", "derive": "row_number"}, "x": "int64"}}
    shardmill.write({"x": [5, 6]}, tmp_path / "in/day=1", schema=schema, where="x = 6")
    shardmill.convert(tmp_path / "in", tmp_path / "out", where="day = 1")
    assert columns(tmp_path / "out") == {"n": [1], "x": [6], "day": [1]}


def test_rows_in_are_rows_written_quarantined_and_filtered(out, saved):
    source = saved("in.csv", "id,x\n1,1\n2,\n3,oops\n4,\n5,5\n6,6\n")
    options = {"schema": {"features": {"id": "int8", "x": {"type": "int8", "required": True}}}, "where": "id > 2"}
    manifest = shardmill.convert(source, out, on_bad_rows="quarantine", **options)
    assert (manifest.records, manifest.quarantined, manifest.filtered) == (2, 2, 2)
    assert [json.loads(line)["place"] for line in (out / "_quarantine.jsonl").open()] == ["line 4", "line 5"]
    with pytest.raises(DataError, match="line 4, column 'x': it is null"):
        shardmill.convert(saved("in.csv", "id,x\n1,1\n2,\n4,\n"), out, mode="overwrite", **options)


@pytest.mark.parametrize("name", ["out.csv", "out.parquet", "out.jsonl"])
def test_steps_serve_every_output(tmp_path, name):
    shardmill.write(PEOPLE.select(["id", "home city"]), tmp_path / "in")
    shardmill.convert(tmp_path / "in", tmp_path / name, where="id < 2", vocabulary={"home city": ["Oslo"]})
    assert columns(tmp_path / name) == {"id": [0, 1], "home city": [1, 0]}


LABELLED = pa.table({"id": range(40_000), "label": ["rare" if n % 10 == 0 else "usual" for n in range(40_000)]})


def test_a_sample_thins_the_training_split_alone(tmp_path):
    split = {"split": "test=0.25,train=0.75", "split_by": "id"}
    shardmill.write(LABELLED, tmp_path / "all", **split)
    for name, seed in ("a", 0), ("same", 0), ("other", 1):
        shardmill.write(LABELLED, tmp_path / name, sample=0.1, seed=seed, shard_size=f"{len(name)}0kB", **split)
    kept = {name: set(columns(tmp_path / name / "train")["id"]) for name in ("all", "a", "same", "other")}
    assert kept["a"] == kept["same"] < kept["all"]
    assert 2800 < len(kept["a"]) < 3200
    assert 200 < len(kept["a"] & kept["other"]) < 400
    assert columns(tmp_path / "a/test") == columns(tmp_path / "all/test")


@pytest.mark.parametrize(
    ("shares", "rare"), [(None, 0.5), ("rare=0.25,usual=0.75", 0.25), ({"rare": 0.05, "usual": 0.95}, 0.05)]
)
def test_rebalancing_gives_the_shares_in_the_training_split_alone(out, shares, rare):
    manifest = shardmill.write(LABELLED, out, split="train=0.8,test=0.2", rebalance="label", class_shares=shares)
    train, test = (Counter(columns(out / split)["label"]) for split in ("train", "test"))
    assert train["rare"] / train.total() == pytest.approx(rare, rel=0.04)
    assert test["rare"] / test.total() == pytest.approx(0.1, abs=0.01)
    whole = "rare" if rare > 0.1 else "usual"
    assert train[whole] == step(manifest, "rebalance")["classes"][whole]["training_rows_in"]
    assert manifest.records + manifest.filtered == len(LABELLED)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rebalance": "paid", "class_shares": {True: 0.5, False: 0.5}}, "null here"),
        ({"rebalance": "id", "class_shares": "0=0.5,7=0.5"}, "has the classes '0', '1'"),
        ({"sample": 0.5, "split_column": "id"}, "`train_split`"),
    ],
)
def test_rebalancing_and_sampling_do_not_guess(out, options, message):
    with pytest.raises(DataError, match=message):
        shardmill.write(PEOPLE, out, **options)


WORDS = {"word": ["b", "a", "b", "c\nd", None, "", "unseen"], "set": ["train"] * 6 + ["test"]}


def test_a_vocabulary_is_learnt_from_the_training_split_and_keras_agrees(tf, out):
    manifest = shardmill.write(iter(pa.table(WORDS).to_batches(2)), out, split_column="set", vocabulary="word")
    words = json.loads((out / "_vocabulary-word.json").read_text())
    assert words == ["b", "", "a", "c\nd"]
    assert (columns(out / "train")["word"], columns(out / "test")["word"]) == ([1, 3, 1, 4, None, 2], [0])
    assert tf.keras.layers.StringLookup(vocabulary=words)(["b", "c\nd", "unseen"]).numpy().tolist() == [1, 4, 0]
    assert (step(manifest, "vocabulary")["words"], step(manifest, "vocabulary")["unknown_values"]) == (4, 1)


def test_listed_and_limited_vocabularies_of_lists_and_numbers(out, saved, cli):
    source = saved("in.jsonl", '{"tags": ["x", "y", null], "n": 5, "w": "é"}\n{"tags": ["y"], "n": 6, "w": "z"}\n')
    listed = saved("words.txt", "\ufeffz\r\né\r\n")
    assert cli("convert", source, out, f"--vocabulary=tags=1,n,w={listed}")[0] == 0
    assert columns(out) == {"tags": [[0, 1, None], [1]], "n": [1, 2], "w": [2, 1]}
    with pytest.raises(SchemaError, match="'a' twice"):
        shardmill.convert(source, out, vocabulary={"w": ["b", "a", "a"]}, mode="overwrite")


def test_a_second_feature_of_the_column_keeps_the_text(out):
    features = {"raw": {"type": "string", "from": "word"}, "word": {"type": "string", "fill": "a"}}
    shardmill.write(WORDS, out, schema={"features": features}, vocabulary={"word": ["a"]})
    records = list(map(features_of, payloads_in(out)))
    assert (records[1], records[4]) == ({"raw": [b"a"], "word": [1]}, {"word": [1]})


def test_an_append_keeps_the_ids(out, saved):
    shardmill.convert(saved("1.csv", "code\n1.50\nx\nx\n"), out, vocabulary="code")
    shardmill.convert(saved("2.csv", "code\n1.50\n1.50\n2\n"), out, mode="append")
    assert columns(out) == {"code": [2, 1, 1, 2, 2, 0]}
    second = saved("3.csv", "code\n2\n")
    with pytest.raises(SchemaError, match="another vocabulary"):
        shardmill.convert(second, out, vocabulary={"code": ["2"]}, mode="append")
    shardmill.convert(second, out, mode="overwrite")
    assert {path.name for path in out.glob("_*")} == {"_SUCCESS", "_manifest.json"}


def test_hash_buckets_are_tensorflows(tf, out):
    texts = ["", "a", "héllo wörld " * 9, "007"]
    shardmill.write(
        {"s": [*texts, None], "lists": [texts] * 5, "n": range(-2, 3)}, out, hash_buckets="s=1000,lists=7,n=1000000007"
    )
    expected = [
        tf.strings.to_hash_bucket_fast(values, count).numpy().tolist()
        for values, count in ((texts, 1000), (texts, 7), (tf.as_string(tf.range(-2, 3)), 1000000007))
    ]
    assert columns(out) == {"s": [*expected[0], None], "lists": [expected[1]] * 5, "n": expected[2]}


ODD = pa.table(
    {
        "a": [1.0, np.nan, None],
        "b": pa.array([[1], [], [np.inf, 2, -np.inf]], pa.list_(pa.float32())),
        "c": pa.array([{"x": np.nan, "n": 1}] * 3),
        "h": pa.array(np.array([np.inf, 1, 2], np.float16)),
    }
)


def test_nan_and_infinity_are_kept_filled_or_refused_by_feature(out):
    manifest = shardmill.write(ODD, out, non_finite="0,a=-1.5,c=keep")
    found = columns(out)
    assert (found["a"], found["b"], found["h"]) == ([1, -1.5, None], [[1], [], [0, 2, 0]], [0, 1, 2])
    assert np.isnan(found["c"][0]["x"])
    assert step(manifest, "non_finite")["values_filled"] == 4
    with pytest.raises(DataError, match="row 3, column 'b': it holds inf"):
        shardmill.write(ODD, out, non_finite={"b": "fail"}, mode="overwrite")
    assert (
        shardmill.write(ODD, out, non_finite="fail,c=0,h=0,b=0", mode="overwrite", on_bad_rows="quarantine").records
        == 2
    )


def test_a_packed_features_rule_covers_its_columns(out):
    schema = {"features": {"v": {"type": "float32", "pack": ["p", "q"]}}}
    shardmill.write({"p": [np.nan], "q": [np.inf]}, out, schema=schema, non_finite="v=9")
    assert list(map(features_of, payloads_in(out))) == [{"v": [9, 9]}]


def test_a_function_may_add_drop_and_multiply_rows_and_columns(out):
    def doubled(batch):
        table = pa.table(batch).append_column("square", pc.multiply(batch["id"], batch["id"])).drop_columns("label")
        return pa.concat_tables([table, table])

    manifest = shardmill.write(iter(LABELLED.to_batches(9000)), out, where="id > 9999", transform=doubled, shuffle=True)
    found = columns(out)
    assert sorted(zip(found["id"], found["square"], strict=True)) == [
        (n, n * n) for n in range(10_000, 40_000) for _ in "ab"
    ]
    assert (list(found), step(manifest, "transform")["rows_out"]) == (["id", "square"], 60_000)


def test_a_function_leaves_the_schemas_layouts_in_place(out):
    schema = {"features": {"v": {"type": "float32", "pack": ["p", "q"]}, "n": {"type": "int8", "from": "N"}}}
    shardmill.write(
        {"p": [1.0], "q": [2.0], "N": [3]},
        out,
        schema=schema,
        transform=lambda batch: batch.set_column(0, "p", batch["q"]),
    )
    assert list(map(features_of, payloads_in(out))) == [{"v": [2, 2], "n": [3]}]


def test_a_function_that_misbehaves(out):
    with pytest.raises(UsageError, match="returned a dict"):
        shardmill.write(PEOPLE, out, transform=lambda batch: {})
    with pytest.raises(DataError, match="'1', '2' for some batches"):
        shardmill.write(
            iter([pa.table({"n": [1]}), pa.table({"n": [2]})]),
            out,
            transform=lambda batch: batch.rename_columns([str(batch["n"][0])]),
        )
    with pytest.raises(UsageError, match="not a function"):
        shardmill.write(PEOPLE, out, transform="lambda batch: batch")


def test_files_are_loaded_from_beside_the_input(out, saved, tmp_path):
    saved("data/img/a.png", b"\x89PNG\0"), saved("data/b.wav", b"")
    source = saved("data/list.csv", f"path,n\nimg/a.png,1\n,2\n{tmp_path}/data/img/../b.wav,3\nabsent,4\n")
    shardmill.convert(source, out, load_files="path", where="n < 4")
    assert columns(out)["path"] == [b"\x89PNG\0", None, b""]
    with pytest.raises(DataError, match=r"line 5, column 'path': there is no file .*data/absent"):
        shardmill.convert(source, out, load_files="path", mode="overwrite")


@pytest.mark.parametrize("path", ["../secret", "{}/secret", "a/../../secret", "file://{}/secret", "{}/data2/../secret"])
def test_a_path_cannot_leave_its_folder(out, saved, tmp_path, path):
    saved("secret", "x")
    with pytest.raises(DataError, match=r"does not lie under .*`files_root`"):
        shardmill.convert(saved("data/list.csv", f"path\n{path.format(tmp_path)}\n"), out, load_files="path")
    shardmill.convert(saved("data/list.csv", "path\nsecret\n"), out, load_files="path", files_root=tmp_path)
    assert columns(out) == {"path": [b"x"]}


def test_large_files_are_loaded_a_few_at_a_time(out, saved, monkeypatch):

    monkeypatch.setattr("shardmill.steps.load_files._BATCH_BYTES", 3000)
    saved("blob", b"x" * 1000)
    sizes = []
    source = saved("list.csv", "path\n" + "blob\n" * 20)
    shardmill.convert(source, out, load_files="path", transform=lambda batch: sizes.append(len(batch)) or batch)
    assert (max(sizes), columns(out)["path"]) == (3, [b"x" * 1000] * 20)


@pytest.mark.parametrize("other", ["spark", "beam"])
def test_the_engines_agree_record_for_record(tmp_path, request, other):
    if other == "spark":
        request.getfixturevalue("spark")
    pq.write_table(LABELLED, source := tmp_path / "in.parquet", row_group_size=10_000)
    options = {
        "where": "id >= 10",
        "transform": lambda batch: batch.append_column("text", batch["id"].cast("string")),
        "split": "train=0.8,test=0.2",
        "sample": 0.9,
        "rebalance": "label",
        "vocabulary": "label",
        "hash_buckets": "text=50",
        "shuffle": True,
        "index": True,
        "shard_size": "200kB-400kB",
    }
    found = []
    for engine in "local", other:
        manifest = shardmill.convert(source, tmp_path / engine, engine=engine, **options)
        found.append(
            (
                [shard.read_bytes() for shard in shards(tmp_path / engine)],
                [each | {"run": 0} for each in manifest.steps],
            )
        )
    assert found[0] == found[1]
    assert len(found[0][0]) >= 4
