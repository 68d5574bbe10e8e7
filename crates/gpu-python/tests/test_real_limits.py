"""Jobs that really allocate, each in its own process under a real limit of 300 MiB."""

import json

import pytest
from folders import BENCHMARKS, importing
from real_jobs.limits import Cgroup

PROGRAM = """
import contextlib, json, multiprocessing, os, re, subprocess, sys, time
import numpy as np
from gpu_headroom import map_batches
from real_jobs.limits import LIMITS
MIB, sizes, limit = 1 << 20, [], LIMITS[sys.argv[1]]()
def taking(need, pause=0.004):
    def step(batch):
        sizes.append(len(batch))
        held = np.ones(need(batch), np.uint8)
        time.sleep(pause)
        return [0] * len(batch)
    return step
with limit.prepared():
    if (child := os.fork()) == 0:
        limit.impose(300 * MIB)
        exec(sys.argv[2])
        print(json.dumps(sizes), flush=True)
        os._exit(0)
    sys.exit(os.waitpid(child, 0)[1] != 0)
"""


@pytest.fixture
def sizes_under(python):
    def run(limit, job):
        if limit == "cgroup":
            try:
                with Cgroup().prepared():
                    pass
            except OSError as error:
                pytest.skip(f"no memory cgroup can be made here: {error}")
        env = {**importing(BENCHMARKS), "OPENBLAS_NUM_THREADS": "1"}
        return json.loads(python("-c", PROGRAM, limit, job, env=env).stdout)

    return run


def test_an_rlimit_is_reached_with_no_failure_and_the_high_water_mark_stands(sizes_under):
    job = """
mark = lambda: re.search(r"VmHWM.*", open("/proc/self/status").read())[0]
np.ones(295 * MIB, np.uint8)
before = mark()
map_batches(taking(lambda batch: len(batch) * MIB, 0.03), range(1000))
assert mark() == before
"""
    sizes = sizes_under("rlimit", job)
    assert sum(sizes) == 1000 and max(sizes) > 200


def test_under_an_rlimit_large_blocks_leave_no_holes_in_the_heap(sizes_under):
    job = """
def is_in_heap():
    block = np.empty(16 * MIB, np.uint8)
    heaps = re.findall(r"(\\w+)-(\\w+) .*heap", open("/proc/self/maps").read())
    return any(int(start, 16) <= block.ctypes.data < int(end, 16) for start, end in heaps)
np.empty(30 * MIB, np.uint8)
sizes += [is_in_heap(), *map_batches(lambda _: [is_in_heap()], [0])]
"""
    assert sizes_under("rlimit", job) == [True, False]


def test_a_failure_is_handled_while_the_call_holds_all_the_memory(sizes_under):
    job = """
def step(batch):
    held = [bytearray(4096) for item in batch for _ in range(16_000 if item >= 90 else 1)]
    sizes.append(len(batch))
    return batch
map_batches(step, range(100))
"""
    assert sum(sizes_under("rlimit", job)) == 100


@pytest.mark.parametrize(
    ("job", "most_calls"),
    [
        pytest.param(
            "need = lambda batch: sum(MIB // 4 if item < 900 else MIB for item in batch)\n"
            "map_batches(taking(need), range(1500))",
            60,
            id="items turn four times heavier",
        ),
        pytest.param(
            "map_batches(taking(lambda batch: 190 * MIB + len(batch) * MIB // 16), range(1500))",
            30,
            id="a fixed cost is most of the room",
        ),
        pytest.param(
            "map_batches(taking(lambda batch: len(batch) * 190 * MIB), range(6))",
            12,
            id="each item is most of the room",
        ),
        pytest.param(
            "images = (np.ones(MIB, np.uint8) for _ in range(900))\n"
            "map_batches(taking(lambda batch: 0), images, lengths=len, restore=False)",
            60,
            id="large items come from an iterator",
        ),
        pytest.param(
            "step = taking(lambda batch: len(batch) * MIB)\n"
            "def visited(batch):\n"
            "    results = step(batch)\n"
            "    if len(sizes) in (8, 12):\n"
            "        limit.set_neighbour(250 * MIB if len(sizes) == 8 else 0)\n"
            "    return results\n"
            "map_batches(visited, range(900))",
            45,
            id="a neighbour comes and goes",
        ),
        pytest.param(
            "def step(batch):\n"
            "    sizes.append(len(batch))\n"
            "    hog = f'import time; held = b\"1\" * {len(batch) * 2 * MIB}; time.sleep(0.1)'\n"
            "    subprocess.run([sys.executable, '-S', '-c', hog], check=True)\n"
            "map_batches(step, range(300))",
            35,
            id="a child takes the memory",
        ),
    ],
)
def test_under_a_cgroup_a_job_neither_dies_nor_crawls(sizes_under, job, most_calls):
    assert len(sizes_under("cgroup", job)) <= most_calls


def test_sibling_jobs_share_the_room(sizes_under):
    job = """
together = multiprocessing.Barrier(7)
def step(batch):
    with contextlib.suppress(Exception):
        together.wait(1)
    return taking(lambda batch: len(batch) * MIB, 0.1)(batch)
jobs = [multiprocessing.Process(target=map_batches, args=(step, range(70))) for _ in range(7)]
[job.start() for job in jobs], [job.join() for job in jobs]
sizes += [job.exitcode for job in jobs]
"""
    assert sizes_under("cgroup", job) == [0] * 7


def test_the_kernel_kills_the_worker_and_not_its_larger_parent(sizes_under):
    job = """
held = np.ones(180 * MIB, np.uint8)
def step(batch):
    return [len(b"1" * sum(MIB // 64 if item < 900 else MIB for item in batch))] * len(batch)
sizes.append(len(map_batches(step, range(1300), isolate=True)))
"""
    assert sizes_under("cgroup", job) == [1300]
