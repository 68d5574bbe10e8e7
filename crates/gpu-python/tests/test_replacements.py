import abc
import copy
import os
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import accelerate.utils
import numpy as np
import pytest
import torch
from failures import DISGUISE, OUT_OF_MEMORY, SHAPES, Doubler

from gpu_headroom import AutoBatchSize, OutOfMemoryError, RetrySignal, find_executable_batch_size


@pytest.mark.parametrize(
    ("room", "reduced", "message"),
    [
        (14, None, OUT_OF_MEMORY),
        (0, [3, 0], OUT_OF_MEMORY),
        (5, [10, 5], OUT_OF_MEMORY),
        (0, None, SHAPES),
        (19, None, "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED. This error may appear if you passed"),
        (19, None, "DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes."),
        (19, None, "MPS backend out of memory (MPS allocated: 9.00 GB)"),
        (19, None, "FATAL ERROR :: MODULE:PT_DEVMEM Allocation failed for size::1024"),
    ],
)
def test_the_decorator_does_what_accelerates_does(room, reduced, message, monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)

    def story(decorator):
        step, told = Doubler(room, message), []

        @decorator(starting_batch_size=20, reduce_batch_size_fn=reduced and iter(reduced).__next__)
        def train(batch_size, first, second=None):
            return len(step(range(batch_size))), first, second

        for arguments in [(1,), (1, 2, 3), (1,)]:
            try:
                told.append(train(*arguments, second=2))
            except (RuntimeError, TypeError) as error:
                told.append((type(error), str(error)[:40]))
        return told, step.sizes

    assert story(find_executable_batch_size) == story(accelerate.utils.find_executable_batch_size)


def test_the_decorator_reads_stderr_and_keeps_the_cause():
    def train(batch_size):
        os.write(2, f"{OUT_OF_MEMORY}\n".encode())
        raise RuntimeError(DISGUISE)

    with pytest.raises(RuntimeError, match="reached zero") as caught:
        find_executable_batch_size(train, 2)()
    assert caught.value.__cause__.args == (DISGUISE,)
    with pytest.raises(RuntimeError, match="run_func_"):
        find_executable_batch_size(lambda size: Doubler(0, DISGUISE)(range(size)), 2)()


def test_each_restart_is_a_warning(caplog):
    def train(size):
        return Doubler(8)(range(size))

    find_executable_batch_size(train, 10)()
    assert [(record.levelname, record.args[:3]) for record in caplog.records] == [
        ("WARNING", ("train", 9, 10)),
        ("WARNING", ("train", 8, 9)),
    ]


@pytest.mark.parametrize("sizes", [[16, 8, 8], [16, 8, 64]])
def test_the_decorator_ends_once_the_size_stops_falling(sizes):
    step = Doubler(0)
    train = find_executable_batch_size(lambda size: step(range(size)), 32, iter(sizes).__next__)
    with pytest.raises(RuntimeError, match="stays at 8"):
        train()
    assert step.sizes == [32, 16, 8]


RANK = """
import sys, torch, torch.distributed as dist
from gpu_headroom import find_executable_batch_size
rank = int(sys.argv[1])
dist.init_process_group("gloo", init_method=sys.argv[2], rank=rank, world_size=2)

@find_executable_batch_size(starting_batch_size=10)
def train(size):
    for step in range(90 // size):
        if rank == 1 and size == 10 and step == 3:
            raise RuntimeError("CUDA out of memory. Tried to allocate 1.00 GiB")
        dist.all_reduce(torch.ones(1))

train()
"""


def test_one_rank_of_two_ends_the_job_and_does_not_start_again(tmp_path):
    commands = [[sys.executable, "-c", RANK, n, f"file://{tmp_path}/store"] for n in "01"]
    ranks = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for command in commands]
    try:
        errors = [rank.communicate(timeout=300)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert all(rank.returncode for rank in ranks)
    assert "does not retry on one rank of 2" in errors[1]


def test_a_rank_retries_only_if_it_works_alone(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(RuntimeError, match="CUDA out of memory"):
        frames_tried(OnGpu(4), 1, 2)
    assert frames_tried(OnGpu(4, alone=True), 1, 2) == [2, 1]
    decorate = find_executable_batch_size(starting_batch_size=2, alone=True)
    assert decorate(lambda size: Doubler(1)(range(size)))() == [0]


class OnGpu(AutoBatchSize):
    def is_gpu_available(self):
        return True


def frames_tried(auto, room, calls, natoms=2, message=OUT_OF_MEMORY):
    step = Doubler(room, message)
    for _ in range(calls):
        auto.execute(lambda frames, _: (len(step(range(frames))), None), 0, natoms)
    return step.sizes


def test_on_a_gpu_it_doubles_until_it_fails_and_stays_below():
    auto = OnGpu(256)
    assert frames_tried(auto, 511, 5) == [128, 256, 512, 256, 256]
    assert (auto.maximum_working_batch_size, auto.minimal_not_working_batch_size) == (512, 1024)
    assert frames_tried(OnGpu(10, factor=3), 50, 5, natoms=1) == [10, 30, 90, 30, 30]


def test_on_a_cpu_it_only_shrinks(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert frames_tried(AutoBatchSize(256), 999, 2) == [128, 128]
    assert frames_tried(copy.deepcopy(AutoBatchSize(256)), 99, 3) == [128, 64, 64]


def test_it_grows_on_a_framework_that_is_imported_later(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    auto = AutoBatchSize(8)
    monkeypatch.setitem(sys.modules, "jax", types.SimpleNamespace(default_backend=lambda: "gpu"))
    assert frames_tried(auto, 999, 3) == [4, 8, 16]


def test_it_is_an_instance_of_a_backends_class_that_is_imported_later(monkeypatch):
    auto = OnGpu()
    base = abc.ABCMeta("AutoBatchSize", (), {"__module__": "deepmd.utils.batch_size"})
    monkeypatch.setitem(sys.modules, base.__module__, types.SimpleNamespace(AutoBatchSize=base))
    backends = abc.ABCMeta("AutoBatchSize", (base,), {"__module__": "deepmd.pt.utils"})
    assert isinstance(auto, backends) and type(copy.deepcopy(auto)) is OnGpu


@pytest.mark.parametrize(("message", "is_oom"), [(DISGUISE, True), (SHAPES, False)])
def test_asking_about_an_error_empties_the_cache_if_memory_ran_out(message, is_oom):
    with mock.patch("torch.cuda.empty_cache") as empty_cache:
        assert OnGpu().is_oom_error(RuntimeError(message)) == is_oom
    assert empty_cache.call_count == is_oom


def test_the_environment_sets_its_size(monkeypatch):
    monkeypatch.setenv("DP_INFER_BATCH_SIZE", "100")
    assert frames_tried(OnGpu(), 999, 3) == [50, 50, 50]
    monkeypatch.setenv("DP_INFER_BATCH_SIZE", "many")
    with pytest.raises(ValueError, match="DP_INFER_BATCH_SIZE must be a whole number"):
        OnGpu()


@pytest.mark.parametrize(
    ("message", "raised"),
    [(OUT_OF_MEMORY, OutOfMemoryError), (DISGUISE, RuntimeError), (SHAPES, RuntimeError)],
)
def test_only_proof_ends_as_out_of_memory(message, raised):
    with pytest.raises(raised) as caught:
        frames_tried(OnGpu(4), 0, 2, message=message)
    assert (caught.value.__cause__ or caught.value).args == (message,)


def test_a_subclass_may_say_what_running_out_is():
    class Eager(OnGpu):
        def is_oom_error(self, e):
            return True

    assert frames_tried(Eager(4), 1, 2, message=SHAPES) == [2, 1]


def test_the_retry_signal_is_caught_as_deepmds_too(monkeypatch):
    theirs = types.SimpleNamespace(RetrySignal=type("RetrySignal", (Exception,), {}))
    monkeypatch.setitem(sys.modules, "deepmd.utils.batch_size", theirs)
    auto = OnGpu(8)
    auto.set_oom_retry_mode(True)
    with pytest.raises(theirs.RetrySignal) as caught:
        frames_tried(auto, 1, 1)
    assert isinstance(caught.value, RetrySignal) and auto.current_batch_size == 4


@pytest.mark.parametrize("library", [np, torch])
def test_execute_all_splits_arrays_and_joins_results(library):
    coordinates, types = library.arange(60).reshape(20, 3), library.arange(3)

    def model(coordinates, types, *, box, shape):
        Doubler(room=5)(coordinates)
        return shape(coordinates + types + box)

    def run(shape):
        return OnGpu(12).execute_all(model, 20, 3, coordinates, types, box=coordinates, shape=shape)

    expected = coordinates * 2 + types
    alone, pair, named = run(lambda x: x), run(lambda x: (x, -x)), run(lambda x: {"energy": x})
    for result in [alone, run(lambda x: (x,)), pair[0], -pair[1], named["energy"]]:
        assert type(result) is type(expected) and (result == expected).all()


def test_the_manuals_example_runs():
    page = (Path(__file__).parents[3] / "docs/replacements.md").read_text()
    exec(page.split("```python\n")[1].split("```")[0], {})
