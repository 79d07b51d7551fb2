"""The loader and the source inside PyTorch's own DataLoaders."""

import subprocess
import sys
from itertools import islice

import pyarrow as pa
import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import shardmill
from loading import batches_of, ids_of, numbered, together
from oracles import shards
from shardmill import DataError, UsageError
from shardmill.torch import load

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(params=["none", "gzip"])
def path(tmp_path, request):
    return numbered(tmp_path / "a", 203, num_shards=4, compression=request.param)


def test_numbers_are_tensors_and_strings_are_lists(tmp_path):
    vectors = pa.array([[1, 2], [3, 4]], pa.list_(pa.float32(), 2))
    shardmill.write({"v": vectors, "t": [[5], [6, 7]], "s": ["a", None], "y": [0.1, 1]}, tmp_path / "a")
    ((features, label),) = DataLoader(load(tmp_path / "a", batch_size=2, label="y", exact=True), batch_size=None)
    assert torch.equal(features["v"], torch.tensor([[1.0, 2], [3, 4]]))
    assert (features["t"].tolist(), features["t"].values.dtype) == ([[5], [6, 7]], torch.int64)
    assert (features["s"], label.tolist(), label.dtype) == (["a", ""], [0.1, 1], torch.float64)
    (collated,) = DataLoader(load(tmp_path / "a", columns=["v", "s", "y"]), batch_size=2)
    assert (collated["v"].shape, collated["s"], collated["y"].dtype) == ((2, 2), ["a", ""], torch.float32)


@pytest.mark.parametrize("workers", [None, 0, 1])
def test_binary_values_are_a_sequence_of_bytes(tmp_path, workers):
    shardmill.write({"b": [b"skipped", b"first", b"a\0", None, b"", b"z"]}, tmp_path / "a")
    loader = load(tmp_path / "a", batch_size=2)
    batches = [batch["b"] for batch in (loader if workers is None else DataLoader(loader, None, num_workers=workers))]
    assert (list(batches[1]), len(batches[2]), batches[2][-1], batches[0][1:]) == ([b"a\0", b""], 2, b"z", [b"first"])


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_workers_give_each_row_once(path, workers):
    loader = load(path, batch_size=8, shuffle=True)
    alone, batches = batches_of(loader), batches_of(DataLoader(loader, batch_size=None, num_workers=workers))
    assert len(batches) == len(loader)
    assert sorted(row for batch in batches for row in batch) == list(range(203))
    assert together(zip(batches[:workers])) == together(zip(alone[:workers]))
    with pytest.raises(UsageError, match="StatefulDataLoader"):
        loader.state_dict()


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_that_stay_learn_of_a_new_epoch(tmp_path, start):
    loader = load(numbered(tmp_path / "a", 100), batch_size=8, shuffle=True)
    batches = DataLoader(loader, None, num_workers=2, persistent_workers=True, multiprocessing_context=start)
    epochs = [loader.set_epoch(epoch) or ids_of(batches) for epoch in (0, 1)]
    assert epochs[0] != epochs[1] == ids_of(loader)


# Not a fork server, which keeps the environment that it started in, and so would not know the store's address.
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_read_a_store(s3, start):
    loader = load(numbered(f"{s3.uri}/a", 100, num_shards=4), batch_size=8, shuffle=True)
    next(iter(loader))
    batches = DataLoader(loader, None, num_workers=2, timeout=120, multiprocessing_context=start)
    assert sorted(ids_of(batches)) == list(range(100))


def test_a_workers_error_keeps_its_type_and_names_the_shard(tmp_path):
    (shard,) = shards(numbered(tmp_path / "a", 100))
    content = bytearray(shard.read_bytes())
    content[-6] ^= 1
    shard.write_bytes(content)
    with pytest.raises(DataError, match=shard.name):
        list(DataLoader(load(tmp_path / "a", batch_size=8), None, num_workers=1))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("stop", [0, 5, 13, None])
def test_a_stateful_dataloader_resumes_on_other_ranks(path, workers, stop):
    def stateful(rank, ranks):
        loader = load(path, batch_size=16 // ranks, shuffle=True, worker_index=rank, num_workers=ranks)
        return loader, StatefulDataLoader(loader, None, num_workers=workers)

    def run(ranks, epoch, state=None, stop=None):
        every = []
        for rank in range(ranks):
            loader, batches = stateful(rank, ranks)
            batches.load_state_dict(state or {})
            loader.set_epoch(epoch)
            every.append(batches_of(islice(iter(batches), stop)))
        return together(every), batches.state_dict()

    (unbroken, _), (before, state) = run(1, 3), run(2, 3, stop=stop)
    if stop is None:
        assert (before, run(1, 4, state)[0]) == (unbroken, run(1, 4)[0])
    else:
        assert before + run(1, 3, state)[0] == unbroken


def test_a_source_is_a_map_style_dataset(path):
    batches = DataLoader(shardmill.open(path), batch_size=16, shuffle=True, num_workers=2)
    rows = ids_of(batches)
    assert rows != sorted(rows) == list(range(203))


def test_neither_loader_imports_another_framework(tmp_path):
    script = (
        "import sys, shardmill; list(shardmill.numpy.load(sys.argv[1])); assert 'torch' not in sys.modules;"
        "list(shardmill.torch.load(sys.argv[1])); assert 'tensorflow' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, numbered(tmp_path / "a", 1)], check=True)
