"""Real processes that append to one dataset at once. CONTENTION_ROUNDS=50 gives the full run."""

import multiprocessing
import os
import random
import re
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import unquote

import pytest

import shardmill
from contenders import KILL, PARTS, PAUSE, append_on_request, ids, read_until_told, source
from shardmill.storage import files

PROCESSES, ROUNDS = 8, int(os.environ.get("CONTENTION_ROUNDS", "3"))
CALLS = 24  # that every append makes, at least, after it has written its intent
OVERTAKERS = 3  # appends that a paused one waits for


def output_in(request, store):
    root = request.getfixturevalue(store)
    return f"{getattr(root, 'uri', root)}/out"


def assert_holds(out, numbers):
    assert sorted(ids(out)) == sorted([*numbers] * PARTS)
    names = [files.relative(file.path, out) for file in files.children(out, recursive=True)[0]]
    assert sum(name.endswith(".tfrecord") for name in names) == len(numbers) * PARTS  # as a glob finds them
    assert "_SUCCESS" in names
    assert not [name for name in names if name.endswith(".intent")]


@pytest.mark.parametrize(
    "store", ["tmp_path", *(pytest.param(each, marks=pytest.mark.real_stores) for each in ("minio", "azure"))]
)
def test_four_appends_at_once_all_succeed(store, request, tmp_path):
    out, barrier = output_in(request, store), threading.Barrier(4)

    def append(number):
        barrier.wait()
        shardmill.convert(source(tmp_path, number), out, mode="append", partition_by="part")

    with ThreadPoolExecutor(4) as pool:
        for first in range(0, 4 * ROUNDS, 4):
            list(pool.map(append, range(first, first + 4)))
    assert_holds(out, range(4 * ROUNDS))


@pytest.fixture
def start():
    """Starts a function in a process, and returns that and a pipe to it."""
    context, started = multiprocessing.get_context("forkserver"), []

    def start_one(target, out):
        ours, theirs = context.Pipe()
        started.append(process := context.Process(target=target, args=(theirs, dict(os.environ), out)))
        process.start()
        theirs.close()
        return process, ours

    yield start_one
    for process in started:
        process.kill()
        process.join()


@pytest.mark.slow
@pytest.mark.parametrize("store", ["tmp_path", pytest.param("minio", marks=pytest.mark.real_stores)])
def test_eight_processes_append_while_some_are_killed_and_some_paused(store, request, tmp_path, start):
    def append(number):
        shardmill.convert(source(tmp_path, number), out, mode="append", partition_by="part")

    out, acknowledged, abandoned, stops = output_in(request, store), [0], [], []
    progress, running = threading.Condition(), set(range(PROCESSES))
    append(0)
    _, reader = start(read_until_told, out)

    def sit_out(index):
        """Returns once others have overtaken this process, or none is left to."""
        with progress:
            running.discard(index)
            enough = len(acknowledged) + OVERTAKERS
            progress.notify_all()
            progress.wait_for(lambda: len(acknowledged) >= enough or not running)
            running.add(index)

    def contend(index):
        chance = random.Random(index)
        process, pipe = start(append_on_request, out)
        for turn in range(ROUNDS):
            path = source(tmp_path, number := 1 + turn * PROCESSES + index)
            stop = {0: KILL, 1: PAUSE, 4: PAUSE}.get((index + 3 * turn) % 8)
            pipe.send((path, stop, chance.randrange(CALLS)))
            if (answer := pipe.recv()) == KILL:
                stops.append("kills")
                process.join()
                process, pipe = start(append_on_request, out)
                if chance.random() < 0.3:
                    abandoned.append(number)
                    continue
                pipe.send((path, None, None))
                answer = pipe.recv()
            elif answer == PAUSE:
                stops.append("pauses")
                sit_out(index)
                while not pipe.poll(0.05):
                    os.kill(process.pid, signal.SIGCONT)
                answer = pipe.recv()
            assert answer == "done"
            with progress:
                acknowledged.append(number)
                progress.notify_all()
        pipe.send(None)

    def contend_and_leave(index):
        try:
            contend(index)
        finally:
            with progress:
                running.discard(index)
                progress.notify_all()

    with ThreadPoolExecutor(PROCESSES) as pool:
        list(pool.map(contend_and_leave, range(PROCESSES)))
    append(last := PROCESSES * ROUNDS + 1)
    if not reader.poll():
        reader.send("stop")
    seen = reader.recv()
    assert isinstance(seen, tuple), seen
    counts = Counter(stops) | Counter(dict(zip(("polls", "full reads", "states"), seen, strict=True)))
    print(f"{len(acknowledged) + 1} acknowledged, {len(abandoned)} killed and not run again, {dict(counts)}")
    assert_holds(out, [*acknowledged, *abandoned, last])  # other jobs have finished what the killed ones began
    assert min(counts["kills"], counts["pauses"], counts["states"]) > 1


def test_above_its_output_a_job_only_looks_for_a_manifest(minio, tmp_path):
    """That look keeps an output out of another dataset. Credentials for the output alone may deny it."""
    out = f"{minio.uri}/team/train"
    for number, mode in enumerate(("error", "overwrite", "append")):
        shardmill.convert(source(tmp_path, number), out, mode=mode, partition_by="part")
    shardmill.compact(out)
    assert sorted(ids(out)) == [1, 1, 2, 2]
    inside = rf"team/train\b|^HEAD /{minio.name}/?$|^POST /{minio.name}/?\?delete"
    above = {request for request in minio.server.requests() if not re.search(inside, unquote(request))}
    assert above == {f"HEAD /{minio.name}/{folder}_manifest.json" for folder in ("", "team/")}
