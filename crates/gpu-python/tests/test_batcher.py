"""What a Batcher keeps, delivers and undoes."""

import gc
import hashlib
import io
import logging
import os
import pickle
import pty
import random
import re
import signal
import subprocess
import sys
import threading
import types

import numpy as np
import pandas as pd
import pytest
import torch
from failures import OUT_OF_MEMORY, Doubler
from PIL import Image

from gpu_headroom import Batcher, CannotRetryError, map_batches


def failing_above(room, step):
    def limited(batch):
        output = step(batch)
        if len(batch) > room:
            raise RuntimeError(OUT_OF_MEMORY)
        return output

    return limited


def raising_at(item, error):
    def step(batch):
        if item in batch:
            raise error
        return batch

    return step


def test_many_calls_fail_about_as_often_as_one_long_call():
    chunked, whole = Doubler(room=40), Doubler(room=40)
    batcher = Batcher(chunked)
    for _ in range(30):
        batcher.map(range(256))
    Batcher(whole).map(range(256 * 30))
    failures = [sum(size > 40 for size in step.sizes) for step in (chunked, whole)]
    assert failures[0] <= failures[1] + 2 <= 8


def test_a_stream_of_a_million_items_runs_in_flat_memory(python):
    program = """
import itertools, gpu_headroom
results = gpu_headroom.Batcher(list).stream(f"{n:0100}" for n in itertools.count())
for count in (250_000, 750_000):
    assert sum(1 for _ in itertools.islice(results, count)) == count
    print(open("/proc/self/statm").read().split()[1])
"""
    early, late = map(int, python("-c", program).stdout.split())
    assert (late - early) * os.sysconf("SC_PAGESIZE") < 10 << 20


@pytest.mark.parametrize("lengths", [None, lambda n: 1 + n * 7 % 50])
@pytest.mark.parametrize("error", [ValueError("corrupt row"), RuntimeError(OUT_OF_MEMORY)])
def test_a_stream_delivers_all_that_came_before_an_error(lengths, error):
    delivered = []
    with pytest.raises(type(error)) as caught:
        delivered.extend(Batcher(raising_at(990, error), lengths=lengths).stream(range(1000)))
    assert delivered == list(range(990)) and caught.value.failed_item == 990


def test_an_error_of_map_carries_the_finished_results_and_names_the_item():
    with pytest.raises(ValueError) as caught:
        map_batches(raising_at(990, ValueError()), range(1000))
    assert caught.value.finished == {n: n for n in range(990)}
    assert caught.value.failed_item == 990


def test_so_does_an_interrupt_of_a_sorted_job():
    with pytest.raises(KeyboardInterrupt) as caught:
        map_batches(raising_at(10, KeyboardInterrupt()), range(1000), lengths=int, max_size=50)
    assert caught.value.finished.items() >= {(n, n) for n in range(60, 1000)}


def test_what_came_before_a_failure_of_the_source_still_runs():
    with pytest.raises(ZeroDivisionError) as caught:
        map_batches(list, (50 // n for n in range(50, -1, -1)))
    assert (len(caught.value.finished), caught.value.failed_item) == (50, 50)


def test_bad_items_can_be_skipped_and_are_named():
    skips = {}
    batcher = Batcher(lambda b: [12 // n for n in b], on_error="skip", on_skip=skips.__setitem__)
    assert batcher.map([1, 2, 0, 3, 0, 4]) == [12, 6, None, 4, None, 3]
    assert batcher.skipped == list(skips) == [2, 4]
    assert isinstance(skips[2], ZeroDivisionError)


def test_a_bug_is_not_taken_for_a_failure_that_the_call_logged_and_handled():
    def step(batch):
        os.write(2, f"caught: {OUT_OF_MEMORY}\n".encode())
        return [{}["label"] if item == 25 else item for item in batch]

    with pytest.raises(KeyError):
        map_batches(step, range(40), max_skipped=5)


def add_in_place(item):
    item["pixels"] += 1
    item["tensor"].mul_(2).unsqueeze_(0)
    item["tags"].append("seen")
    item["box"].inner.count += 1
    return (
        item["pixels"].sum().item(),
        item["tensor"].tolist(),
        len(item["tags"]),
        item["box"].inner.count,
        item["file"].read(),
        item.pop("name"),
    )


def test_a_retry_sees_the_items_as_they_were():
    def items():
        return [
            {
                "pixels": np.full(3, n),
                "tensor": torch.full((2,), n),
                "tags": [],
                "box": types.SimpleNamespace(inner=types.SimpleNamespace(count=n)),
                "file": io.BytesIO(b"text"),
                "name": n,
            }
            for n in range(40)
        ]

    step = failing_above(3, lambda batch: [add_in_place(item) for item in batch])
    assert map_batches(step, items()) == [add_in_place(item) for item in items()]


@pytest.mark.parametrize("make", [np.array, torch.tensor, pd.Series])
def test_so_does_a_retry_on_rows(make):
    def step(batch):
        batch += 1
        return batch

    assert map_batches(failing_above(3, step), make(range(40))) == list(range(1, 41))


def test_so_does_a_retry_on_images_whether_decoded_or_not(tmp_path):
    def step(batch):
        for image in batch:
            image.thumbnail((image.width // 2,) * 2)
        return [image.width for image in batch]

    Image.new("L", (64, 64)).save(tmp_path / "image.png")
    images = [
        Image.open(tmp_path / "image.png") if n % 2 else Image.new("L", (64, 64)) for n in range(20)
    ]
    assert map_batches(failing_above(3, step), images) == [32] * 20


def test_items_that_a_failed_call_has_used_up_are_refused():
    step = failing_above(3, lambda batch: [sum(item) for item in batch])
    with pytest.raises(CannotRetryError, match="list_iterator") as caught:
        map_batches(step, [iter([1, 2]) for _ in range(40)])
    assert OUT_OF_MEMORY in str(caught.value.__cause__)


def test_so_are_items_whose_state_cannot_be_read():
    def step(batch):
        return [item.update(b"x") or item.hexdigest() for item in batch]

    with pytest.raises(CannotRetryError, match="HASH"):
        map_batches(failing_above(3, step), [hashlib.sha256() for _ in range(40)])


class Node:
    def __init__(self, below):
        self.count, self.log = 0, logging.getLogger("items")
        self.child = Node(below - 1) if below else None
        if self.child:
            self.child.parent = self


def test_an_items_own_objects_are_restored_at_any_depth():
    def visit_leaf(node):
        while node.child:
            node = node.child
        node.count += 1
        return node.count

    step = failing_above(3, lambda batch: [visit_leaf(node) for node in batch])
    assert map_batches(step, [Node(8) for _ in range(40)]) == [1] * 40


def test_a_buffer_is_restored_and_a_match_needs_no_restoring():
    def step(batch):
        for view, _ in batch:
            view[0] += 1
        return [view[0] + match.end() for view, match in batch]

    items = [(memoryview(bytearray(1)), re.match("a", "a")) for _ in range(40)]
    assert map_batches(failing_above(3, step), items) == [2] * 40


def draws(batch):
    return [(random.random(), np.random.rand(), float(torch.rand(()))) for _ in batch]


def seed():
    random.seed(0), np.random.seed(0), torch.manual_seed(0)


def test_a_failed_calls_random_draws_are_undone():
    seed()
    expected = draws(range(60))
    seed()
    assert map_batches(failing_above(3, draws), range(60)) == expected


def test_a_worker_gives_what_the_program_would_have_given_after_a_restart_too(tmp_path):
    def step(lock, batch):
        noise = [float(torch.rand(())) + random.random() for _ in batch]
        if 20 in batch and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        modes = torch.zeros(1).dtype, torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
        return [(value, *modes, lock.locked()) for value in noise]

    torch.set_default_dtype(torch.float64)
    try:
        runs = []
        for isolate in (True, False):
            seed()
            with torch.no_grad(), torch.autocast("cpu"):
                runs.append(map_batches(step, range(30), isolate=isolate, setup=threading.Lock))
            runs[-1].append(draws([0])[0][::2])
    finally:
        torch.set_default_dtype(torch.float32)
    assert runs[0] == runs[1] and runs[0][0][1:4] == (torch.float64, False, True)


def test_named_sizes_and_padding_give_only_those_shapes():
    step = Doubler(room=100)
    assert Batcher(step, sizes=[16, 64], pad=True).map(range(211)) == list(range(0, 422, 2))
    assert set(step.sizes) == {16, 64}
    assert Batcher(lambda b: b + 1, sizes=[8], pad=True)(np.arange(11)).tolist() == [*range(1, 12)]


def test_a_replay_cuts_the_same_batches():
    def centred(batch):
        return batch - batch.mean()

    data, cuts = np.arange(500.0), []
    first = map_batches(failing_above(30, centred), data, record=cuts)
    assert map_batches(centred, data, replay=cuts) == first != map_batches(centred, data)


def test_lengths_may_be_fractions_and_keys_keep_items_apart():
    clips = [(0.01 + n % 9 / 4, n % 3) for n in range(300)]

    def step(batch):
        assert len({rate for _, rate in batch}) == 1
        if len(batch) * max(seconds for seconds, _ in batch) > 20:
            raise RuntimeError(OUT_OF_MEMORY)
        sizes.append(len(batch))
        return batch

    sizes = []
    assert map_batches(step, clips, lengths=lambda it: it[0], key=lambda it: it[1]) == clips
    assert len(sizes) < 60


def test_the_next_batch_is_prepared_while_this_one_runs():
    prepared = threading.Condition()
    begun, overlaps = set(), []

    def prepare(batch):
        with prepared:
            begun.add(batch[0])
            prepared.notify_all()
        return [item * 2 for item in batch]

    def step(batch):
        following = batch[-1] // 2 + 1
        if 30 < following < 200:
            with prepared:
                overlaps.append(prepared.wait_for(lambda: following in begun, 5))
        return batch

    assert map_batches(step, range(200), prepare=prepare, max_size=8) == list(range(0, 400, 2))
    assert len(overlaps) > 15 and all(overlaps)


def test_it_pickles_the_same_before_and_after_use():
    batcher = Batcher(list, max_size=5)
    before = pickle.dumps(batcher)
    batcher.map(range(20))
    assert pickle.dumps(batcher) == before
    assert pickle.loads(before).map("a b".split()) == ["a", "b"]  # noqa: SIM905


def test_failures_do_not_each_collect_all_garbage():
    def step(batch):
        if any(item % 100 == 50 for item in batch):
            raise MemoryError
        return [{"tags": [item]} for item in batch]

    before = gc.get_stats()[2]["collections"]
    batcher = Batcher(step, max_skipped=100, on_skip=lambda *_: None)
    batcher.map(range(10_000))
    assert len(batcher.skipped) == 100
    assert gc.get_stats()[2]["collections"] - before < 100


def test_a_job_leaves_descriptors_threads_and_stderr_as_they_were(python):
    program = """
import os, sys, gpu_headroom
class Tee:
    write = flush = lambda *_: None
sys.stderr = Tee()
def state():
    return sorted(os.listdir("/proc/self/fd")), os.fstat(2).st_ino
before, batcher = state(), gpu_headroom.Batcher(list)
assert batcher.map(range(99)) == list(range(99)) and state() == before
for _ in batcher.stream(range(99)):
    assert state()[1] == before[1]
assert state() == before
print("same")
"""
    assert python("-c", program).stdout == "same\n"


def test_a_terminal_stays_one_during_a_call():
    program = "import os, gpu_headroom as g; print(g.map_batches(lambda _: [os.isatty(2)], [0]))"
    ours, theirs = pty.openpty()
    done = subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, stderr=theirs)
    os.close(ours), os.close(theirs)
    assert done.stdout == b"[True]\n"


def test_a_file_that_took_the_place_of_a_closed_stderr_is_left_alone():
    program = """
import gpu_headroom
own = open(gpu_headroom.__file__, "rb", buffering=0)
print(own.fileno(), gpu_headroom.map_batches(lambda b: [own.seek(n) for n in b], range(3)))
"""
    command = ["sh", "-c", 'exec "$@" 2>&-', "sh", sys.executable, "-c", program]
    assert subprocess.run(command, stdout=subprocess.PIPE).stdout == b"2 [0, 1, 2]\n"


def test_stderr_still_works_after_a_signal_to_every_process(python):
    program = """
import glob, os, signal, sys, time, gpu_headroom
def step(batch):
    children = [pid for path in glob.glob("/proc/self/task/*/children") for pid in open(path).read().split()]
    for pid in children:
        os.kill(int(pid), signal.SIGTERM), os.kill(int(pid), signal.SIGUSR1)
    time.sleep(0.2)
    print("saving", file=sys.stderr, flush=True)
    return [len(children)]
print(gpu_headroom.map_batches(step, [0]))
"""  # noqa: E501
    done = python("-c", program)
    assert (done.stdout, done.stderr) == ("[1]\n", "saving\n")
