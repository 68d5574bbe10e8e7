import os
import signal
import threading
import time
import traceback
from pathlib import Path

import numpy as np
import pytest
from failures import OUT_OF_MEMORY, SHAPES, Doubler

from gpu_headroom import WorkerError, classify, map_batches

THRUST = (
    "terminate called after throwing an instance of 'thrust::system::system_error'\n"
    "  what():  CUDA free failed: cudaErrorMemoryAllocation: out of memory\n"
)


def aborting_above(room):
    def step(batch):
        if len(batch) > room:
            os.write(2, THRUST.encode())
            os.abort()
        return [(item, os.getpid()) for item in batch]

    return step


def test_an_abort_becomes_a_retry(capfd):
    items, workers = zip(*map_batches(aborting_above(3), range(40), isolate=True), strict=True)
    assert items == tuple(range(40))
    assert os.getpid() not in workers and len(set(workers)) > 1
    assert not any(Path(f"/proc/{worker}").exists() for worker in workers)
    assert "thrust" in capfd.readouterr().err


def test_an_abort_that_persists_becomes_an_exception():
    with pytest.raises(WorkerError, match=r"(?s)SIGABRT.*thrust") as caught:
        map_batches(aborting_above(0), range(5), isolate=True, patience=0)
    assert classify(caught.value).class_ == "device_oom"


def test_an_exception_is_retried_over_an_array():
    assert map_batches(Doubler(room=3), np.arange(40), isolate=True) == list(range(0, 80, 2))


def test_stderr_explains_an_exception():
    def step(batch):
        if len(batch) > 1:
            os.write(2, f"{OUT_OF_MEMORY}\n".encode())
            raise RuntimeError("the call failed")
        return batch

    assert map_batches(step, range(20), isolate=True) == list(range(20))


def test_a_bug_runs_once_and_keeps_its_type_cause_and_traceback(tmp_path):
    def step(batch):
        with open(tmp_path / "calls", "a") as calls:
            calls.write(".")
        raise KeyError("layer") from RuntimeError(SHAPES)

    with pytest.raises(KeyError, match="layer") as caught:
        map_batches(step, range(5), isolate=True)
    assert caught.value.__cause__.args == (SHAPES,)
    assert "in step" in "".join(traceback.format_exception(caught.value))
    assert (tmp_path / "calls").read_text() == "."


def test_what_cannot_be_pickled_is_named():
    def step(batch):
        raise ValueError(threading.Lock())

    with pytest.raises(WorkerError, match="ValueError"):
        map_batches(step, [1], isolate=True)
    with pytest.raises(TypeError, match="must be picklable"):
        map_batches(threading.Lock().acquire, [1], isolate=True)


def test_a_hang_costs_one_call(tmp_path):
    def step(batch):
        if not (tmp_path / "hung").exists():
            (tmp_path / "hung").touch()
            time.sleep(600)
        return batch

    assert map_batches(step, [1, 2], isolate=True, time_limit=2) == [1, 2]


def test_ctrl_c_passes_through_and_ends_the_worker(tmp_path):
    def step(batch):
        (tmp_path / "pid").write_text(str(os.getpid()))
        os.kill(os.getppid(), signal.SIGINT)
        time.sleep(600)

    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            map_batches(step, [1], isolate=True)
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert not Path("/proc", (tmp_path / "pid").read_text()).exists()


def test_a_script_needs_no_main_guard(python):
    program = """
import gpu_headroom
print("started")
factor = 3
print(gpu_headroom.map_batches(lambda b: [n * factor for n in b], [1, 2], isolate=True))
"""
    assert python("-c", program).stdout == "started\n[3, 6]\n"
