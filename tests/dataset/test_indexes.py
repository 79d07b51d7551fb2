import json
import subprocess
import sys

import numpy as np
import pytest

import shardmill

ROWS = {"id": range(3000), "blob": [b"x" * (n % 200) for n in range(3000)]}

# In a process of its own, as the package's protobuf messages clash with TensorFlow's.
READER = """
import json, sys
from tfrecord.reader import tfrecord_loader
from tfrecord.tools.tfrecord2idx import create_index
halves = []
for stem in (path.removesuffix(".tfrecord") for path in sys.argv[2:]):
    create_index(stem + ".tfrecord", sys.argv[1])
    assert open(sys.argv[1]).read() == open(stem + ".tfindex").read()
    for half in 0, 1:
        rows = tfrecord_loader(stem + ".tfrecord", stem + ".tfindex", {"id": "int"}, shard=(half, 2))
        halves.append([int(row["id"][0]) for row in rows])
print(json.dumps(halves))
"""


def halves(tmp_path, *shards):
    return json.loads(subprocess.check_output([sys.executable, "-c", READER, tmp_path / "theirs", *shards]))


@pytest.mark.parametrize(
    "options", [{"shard_size": "50kB-100kB"}, {"num_shards": 3, "shuffle": True, "split": "a=0.5,b=0.5"}]
)
def test_the_tfrecord_package_makes_the_same_index_and_seeks_by_ours(tmp_path, options):
    shardmill.write(ROWS, tmp_path / "out", index=True, **options)
    found = [id_ for half in halves(tmp_path, *(tmp_path / "out").rglob("*.tfrecord")) for id_ in half]
    assert sorted(found) == np.sort(shardmill.read(tmp_path / "out").read_all()["id"]).tolist() == list(range(3000))


def test_indexes_come_and_go_with_their_shards(tmp_path, cli):
    for rows in [], [1, 2], [3]:
        shardmill.write({"id": np.array(rows, np.int64)}, tmp_path / "out", index=True, mode="append")
    assert sorted(path.suffix for path in tmp_path.glob("out/part-*")) == [".tfindex"] * 2 + [".tfrecord"] * 2
    assert cli("verify", tmp_path / "out")[0] == 0
    shardmill.write(ROWS, tmp_path / "one.tfrecord", index=True)
    assert halves(tmp_path, tmp_path / "one.tfrecord")[1] == list(range(1500, 3000))
    for name in "out", "one.tfrecord":
        shardmill.write(ROWS, tmp_path / name, mode="overwrite")
    assert not list(tmp_path.rglob("*.tfindex"))
