import signal
import sqlite3

import numpy as np
import pytest
import torch

from gpu_headroom import Batcher, CheckpointError, map_batches

JOB = """
import os, random, signal, sys, gpu_headroom
path, last = sys.argv[1], int(sys.argv[2])
random.seed(0)
def step(batch):
    draws = [random.random() for _ in batch]
    if any(item["n"] == last for item in batch):
        os.kill(os.getpid(), signal.SIGKILL)
    print(*(item["n"] for item in batch), file=sys.stderr, flush=True)
    return draws
items = ({"n": n, "tags": {"a", "b", "c"}} for n in range(300))
print(list(gpu_headroom.Batcher(step, max_size=20).stream(items, checkpoint=path)))
"""


def test_a_job_that_is_killed_ends_as_an_unbroken_one_and_runs_each_item_once(python, tmp_path):
    runs = [python("-c", JOB, tmp_path / "job", last, check=False) for last in (0, 70, 299, -1)]
    assert [run.returncode for run in runs] == [-signal.SIGKILL] * 3 + [0]
    assert [int(n) for run in runs for n in run.stderr.split()] == list(range(300))
    assert runs[-1].stdout == python("-c", JOB, tmp_path / "unbroken", -1).stdout


@pytest.mark.parametrize("make", [list, np.array, torch.tensor])
def test_the_work_of_other_items_is_refused(tmp_path, make):
    results = map_batches(list, make(range(30)), lengths=int, checkpoint=tmp_path)
    assert map_batches(pytest.fail, make(range(30)), checkpoint=tmp_path) == results
    for other in ([*range(29), 99], range(29)):
        with pytest.raises(CheckpointError, match="other items"):
            map_batches(pytest.fail, make(other), checkpoint=tmp_path)


def test_a_file_that_is_in_use_or_no_checkpoint_is_refused_and_left_alone(tmp_path):
    running = Batcher(list).stream(range(99), checkpoint=tmp_path / "used")
    next(running)
    (tmp_path / "notes").write_text("my notes " * 99)
    sqlite3.connect(tmp_path / "theirs").execute("CREATE TABLE t (x)").connection.close()
    for name, cause in [("used", "locked"), ("notes", "not a database"), ("theirs", "another")]:
        with pytest.raises(CheckpointError, match=cause):
            map_batches(list, range(99), checkpoint=tmp_path / name)
    assert (tmp_path / "notes").read_text() == "my notes " * 99
    assert list(running) == list(range(1, 99))
