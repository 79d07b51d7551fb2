"""A dataset carries its recipe: through appends, --like, resharding and every reader."""

import json

import pyarrow.compute as pc
import pytest

import shardmill
from shardmill.dataset.places import INDEX_SUFFIX
from shardmill.errors import DataError, SchemaError, StorageError

FIRST = "id,city,day,y\n1,Oslo,1,1\n2,Oslo,1,\n3,Lima,2,0\n"
SECOND = "id,city,day,y\n4,Lima,2,\n5,Lima,3,1\n6,Pune,3,0\n"
SCALED = {
    "features": {"id": "int64", "y": {"type": "float32", "fill": 0.5}, "town": {"type": "string", "from": "city"}}
}


def columns(path, **options):
    return shardmill.read(path, **options).read_all().sort_by("id").to_pydict()


def doubled(batch):
    return batch.set_column(0, "id", pc.multiply(batch["id"], 2))


@pytest.fixture
def first(saved):
    return saved("1.csv", FIRST)


@pytest.fixture
def second(saved):
    return saved("2.csv", SECOND)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def tokenizer(saved):
    from tokenizers import Tokenizer, models, pre_tokenizers

    def save(*words):
        made = Tokenizer(models.WordLevel({word: index for index, word in enumerate(("?", *words))}, "?"))
        made.pre_tokenizer = pre_tokenizers.Whitespace()
        return saved(f"{'-'.join(words)}.json", made.to_str())

    return save


@pytest.mark.parametrize(
    "options",
    [
        {
            "vocabulary": {"city": ["Lima", "Oslo"]},
            "hash_buckets": {"day": 7},
            "split": "a=0.5,b=0.5",
            "split_by": "id",
        },
        {"schema": SCALED},
        {"source_field": "file", "partition_by": "day", "index": True},
        {"floats": "float32", "compression": "gzip", "split": "a=0.5,b=0.5"},
    ],
)
def test_an_append_inherits_the_recipe(first, second, out, tmp_path, engine, options):
    shardmill.convert(first, out, **options)
    appended = shardmill.convert(second, out, mode="append", engine=engine)
    at_once = shardmill.convert([first, second], tmp_path / "once", **options)
    assert (appended.schema, appended.recipe.options) == (at_once.schema, at_once.recipe.options)
    for split in at_once.splits or [None]:
        assert columns(out, input_split=split) == columns(tmp_path / "once", input_split=split)
    assert len(list(out.rglob(f"*{INDEX_SUFFIX}"))) == len(appended.shards) * options.get("index", False)


def test_contradictions_come_in_one_message(first, second, out, cli):
    shardmill.convert(first, out, hash_buckets={"city": 7}, split="a=0.5,b=0.5", source_field="f")
    others = "--hash-buckets", "city=8", "--split", "a=0.9,b=0.1", "--source-field", "g"
    status, _, message = cli("convert", second, out, "--mode", "append", *others)
    assert status == 1
    assert all(each in message for each in ("city=7", "city=8", "a=0.5", "a=0.9", "--source-field f"))


@pytest.mark.parametrize("options", [{"where": "y is not null"}, {"transform": doubled}, {"sample": 0.5}])
def test_filters_are_never_assumed(first, second, out, options):
    shardmill.convert(first, out, **options)
    before = columns(out)["id"]
    with pytest.raises(StorageError) as caught:
        shardmill.convert(second, out, mode="append")
    assert "--like" in caught.value.describe()
    assert "--no-filters" in caught.value.describe()
    shardmill.convert(second, out, mode="append", no_filters=True)
    assert columns(out)["id"] == sorted([*before, 4, 5, 6])


def test_like_repeats_the_filters_in_an_append(first, second, out):
    shardmill.convert(first, out, where="y is not null", transform=doubled)
    with pytest.raises(StorageError, match="doubled"):
        shardmill.convert(second, out, mode="append", like=out)
    shardmill.convert(second, out, mode="append", like=out, transform=doubled)
    assert columns(out)["id"] == [2, 6, 10, 12]


def test_like_learns_nothing_and_neither_splits_nor_samples(first, second, out, tmp_path, engine):
    shardmill.convert(first, out, vocabulary="city", where="id != 5", split="a=0.999,b=0.001", sample=0.999)
    made = shardmill.convert(second, tmp_path / "eval", like=out, engine=engine)
    assert columns(tmp_path / "eval") == {"id": [4, 6], "city": [2, 0], "day": [2, 3], "y": [None, 0]}
    assert (made.splits, "sample" in made.recipe.options) == ((), False)
    assert (tmp_path / "eval/_vocabulary-city.json").read_bytes() == (out / "_vocabulary-city.json").read_bytes()
    assert len(columns([out, tmp_path / "eval"])["id"]) == 5


def test_like_carries_types_schemas_and_tokens(first, saved, out, tmp_path, tokenizer):
    shardmill.convert(first, out, schema=SCALED)
    shardmill.convert(saved("e.csv", "id,city,y\n7,007,\n"), tmp_path / "a", like=out)
    shardmill.convert(saved("g.csv", "id,y\n9,2\n"), out, mode="append")
    assert (columns(out)["y"], columns(out)["city"]) == ([1, 0.5, 0, 2], ["Oslo", "Oslo", "Lima", None])
    assert columns(tmp_path / "a") == {"id": [7], "y": [0.5], "city": ["007"]}
    shardmill.convert(first, tmp_path / "t", tokenizer=tokenizer("Lima", "Oslo"), text_field="city")
    shardmill.convert(saved("f.csv", "id,city\n8,Oslo Lima 1\n"), tmp_path / "b", like=tmp_path / "t")
    assert columns(tmp_path / "b")["tokens"] == [[2, 1, 0]]


def test_a_dataset_serves_as_a_schema(first, saved, out, tmp_path, cli):
    shardmill.convert(first, out)
    source = saved("e.csv", "id,city,day,y\n7,12,,\n")
    assert (
        shardmill.convert(source, tmp_path / "a", schema=out).schema
        == shardmill.Manifest.load(f"{out}/_manifest.json").schema
    )
    jobs = {
        "train": {"input": "1.csv", "output": "train", "vocabulary": "city"},
        "plain": {"input": "1.csv", "output": "plain"},
        "eval": {"input": "e.csv", "output": "eval", "like": "train"},
        "typed": {"input": "e.csv", "output": "typed", "schema": "plain"},
    }
    assert cli("run", saved("jobs.yaml", json.dumps({"jobs": jobs})))[0] == 0
    assert (columns(tmp_path / "eval")["city"], columns(tmp_path / "typed")["city"]) == ([0], ["12"])


def test_a_spark_frame_uses_a_learnt_vocabulary(first, out, tmp_path, spark):
    from shardmill.spark import write_tfrecords

    shardmill.convert(first, out, vocabulary="city")
    frame = spark.createDataFrame([(7, "Lima"), (8, "Pune")], "id long, city string")
    write_tfrecords(frame, tmp_path / "like", like=out)
    write_tfrecords(frame, out, mode="append")
    assert (columns(tmp_path / "like")["city"], columns(out)["city"]) == ([2, 0], [1, 1, 2, 2, 0])


def test_a_beam_collection_uses_a_learnt_vocabulary(first, out, tmp_path):
    import apache_beam as beam

    from shardmill.beam import WriteTFRecords

    shardmill.convert(first, out, vocabulary="city")
    with beam.Pipeline() as pipeline:
        rows = pipeline | beam.Create([{"id": 7, "city": "Lima"}, {"id": 8, "city": "Pune"}])
        _ = rows | WriteTFRecords(tmp_path / "like", like=out)
    assert columns(tmp_path / "like")["city"] == [2, 0]


@pytest.mark.parametrize("change", [{"compression": "gzip"}, {"shard_size": "1kB-2kB"}, {"shuffle": True}])
def test_resharding_keeps_everything(first, second, out, tmp_path, change):
    options = {"vocabulary": "city", "partition_by": "day", "run_id": "monday", "where": "id > 0"}
    old = shardmill.convert(first, out, **options)
    new = shardmill.convert(out, again := tmp_path / "again", **change)
    assert (new.recipe, new.partition_by, new.run_ids) == (old.recipe, ("day",), ("monday",))
    assert (new.side_files, columns(again)) == (old.side_files, columns(out))
    shardmill.convert([first, second], again, mode="append", like=again, new_files=True)
    assert columns(again)["city"] == [1, 1, 2, 2, 2, 0]


def test_resharding_keeps_a_tokenizer(saved, out, tmp_path, tokenizer):
    shardmill.convert(saved("a.txt", "a b\n"), out, tokenizer=tokenizer("a", "b"))
    shardmill.convert(out, again := tmp_path / "again", compression="gzip")
    shardmill.convert(saved("b.txt", "b\n"), again, mode="append")
    assert shardmill.read(again).read_all()["tokens"].to_pylist() == [[1, 2], [2]]


@pytest.mark.parametrize("options", [{}, {"vocabulary": "city"}])
def test_ids_are_never_encoded_twice(first, second, out, tmp_path, options):
    shardmill.convert(first, out, vocabulary="city")
    shardmill.convert(second, tmp_path / "same", like=out)
    shardmill.convert(second, tmp_path / "other", vocabulary="city")
    with pytest.raises(SchemaError, match="city"):
        shardmill.convert(tmp_path / "other", out, mode="append", **options)
    shardmill.convert(tmp_path / "same", out, mode="append", **options)
    shardmill.convert(out, tmp_path / "again", **options)
    assert columns(out)["city"] == columns(tmp_path / "again")["city"] == [1, 1, 2, 2, 2, 0]


def test_a_transform_is_not_applied_twice(first, second, out, tmp_path):
    shardmill.convert(first, out, transform=doubled)
    shardmill.convert(second, tmp_path / "ready", like=out, transform=doubled)
    shardmill.convert(tmp_path / "ready", out, mode="append")
    assert columns(out)["id"] == [2, 4, 6, 8, 10, 12]


@pytest.fixture(params=["vocabulary", "buckets", "tokenizer", "plain"])
def mixed(request, first, second, tmp_path, tokenizer):
    """A folder of two datasets that disagree, and the column that they disagree about."""
    name, *both = {
        "vocabulary": ("city", {"vocabulary": "city"}, {"vocabulary": "city"}),
        "buckets": ("city", {"hash_buckets": {"city": 7}}, {"hash_buckets": {"city": 8}}),
        "tokenizer": ("tokens", *({"tokenizer": tokenizer(word), "text_field": "city"} for word in ("Oslo", "Lima"))),
        "plain": ("y", {"hash_buckets": {"y": 7}}, {}),
    }[request.param]
    for part, (source, options) in enumerate(zip((first, second), both, strict=True)):
        shardmill.convert(source, tmp_path / f"p/part={part}", **options)
    return tmp_path / "p", name


def test_readers_refuse_ids_that_mean_two_things(mixed, out, cli):
    folder, name = mixed
    for arguments in ("convert", folder, out), ("convert", folder, f"{out}.csv"), ("stats", folder):
        status, _, message = cli(*arguments)
        assert (status, "--like" in message, repr(name) in message) == (1, True, True)
    with pytest.raises(SchemaError, match="two things"):
        shardmill.read(folder)
    assert (
        columns(folder, columns=["id"])
        == columns(folder, schema={"features": {"id": "int64"}, "extra_columns": "ignore"})
        == {"id": [1, 2, 3, 4, 5, 6]}
    )


@pytest.mark.parametrize("mixed", ["vocabulary"], indirect=True)
def test_spark_beam_and_loaders_refuse_them_too(mixed, spark):
    import apache_beam as beam

    from shardmill.beam import ReadTFRecords
    from shardmill.spark import read_tfrecords
    from shardmill.tensorflow import load

    folder = str(mixed[0])
    with pytest.raises(SchemaError, match="two things"):
        read_tfrecords(spark, folder)
    with pytest.raises(SchemaError, match="two things"):
        load(folder, batch_size=2)
    with pytest.raises(Exception, match="two things"), beam.Pipeline() as pipeline:
        _ = pipeline | ReadTFRecords(folder)


def test_the_recipe_and_the_unknown_share_are_shown(first, second, out, cli, saved):
    cli("convert", first, out, "--vocabulary", "city", "--where", "id > 0")
    assert "1 of 3 values (33.3%)" in cli("convert", second, out, "--mode", "append", "--like", out)[1]
    shown = cli("inspect", out)[1]
    assert "--vocabulary city" in shown
    assert "id > 0" in shown
    with pytest.raises(DataError, match="none of its 3 values"):
        shardmill.convert(first, f"{out}2", vocabulary={"city": saved("words.txt", "OSLO\nLIMA\n")})


def test_files_of_one_name_are_told_apart(saved, out):
    sources = [saved(f"{kind}/train.jsonl", f'{{"id": {index}}}') for index, kind in enumerate(("web", "code"))]
    shardmill.convert(sources, out, source_field="f")
    assert columns(out)["f"] == ["web/train.jsonl", "code/train.jsonl"]


def test_a_job_that_loads_files_publishes_their_present_bytes(saved, out, monkeypatch):
    from shardmill.dataset import commit

    def killed(*_):
        raise KeyboardInterrupt

    picture = saved("a.bin", b"old")
    source = saved("in.csv", f"id,path\n1,{picture}\n")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(commit, "declare", killed)
        shardmill.convert(source, out, load_files="path")
    picture.write_bytes(b"new")
    shardmill.convert(source, out, load_files="path")
    assert columns(out)["path"] == [b"new"]


def test_resharding_keeps_a_lone_split(out, tmp_path):
    shardmill.write({"id": [1], "set": ["test"]}, out, split_column="set")
    assert shardmill.convert(out, tmp_path / "again").splits == ("test",)
    assert shardmill.convert(out, tmp_path / "chosen", input_split="test").splits == ()
