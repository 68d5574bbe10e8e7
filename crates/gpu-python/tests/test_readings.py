"""Batches follow the readings, so that a job reaches the limit without running into it."""

import itertools

import pytest
import torch
from failures import OUT_OF_MEMORY

from gpu_headroom import map_batches

MIB = 1 << 20


class Accelerator:
    """A torch device module with 1 GiB, of which the model takes 200 MiB and an item 8."""

    def __init__(self, in_use, call_seconds):
        self.in_use, self.call_seconds, self.peak, self.sizes = in_use, call_seconds, 0, []

    def step(self, batch):
        self.in_use = True
        self.sizes.append(len(batch))
        if len(batch) > 103:
            raise torch.OutOfMemoryError(OUT_OF_MEMORY)
        self.peak = (200 + 8 * len(batch)) * MIB
        return batch

    def install(self, monkeypatch, name):
        functions = {
            "is_available": lambda: True,
            "is_initialized": lambda: self.in_use,
            "current_device": lambda: 0,
            "synchronize": lambda _: None,
            "empty_cache": lambda: None,
            "mem_get_info": lambda _: (524 * MIB, 1024 * MIB),
            "memory_reserved": lambda _: 500 * MIB,
            "memory_allocated": lambda _: 200 * MIB,
            "max_memory_allocated": lambda _: self.peak,
            "reset_peak_memory_stats": lambda _: setattr(self, "peak", 200 * MIB),
        }
        module = type(name, (), functions)
        monkeypatch.setattr(torch, name, module, raising=False)
        monkeypatch.setattr("time.thread_time", itertools.count(0, 1e-4).__next__)
        # Every call takes as long, so a larger batch always pays.
        monkeypatch.setattr("time.perf_counter", lambda: len(self.sizes) * self.call_seconds)


@pytest.mark.parametrize(
    ("name", "in_use", "device"),
    [("cuda", True, None), ("npu", False, None), ("npu", False, "npu:0")],
)
@pytest.mark.parametrize("call_seconds", [1, 1e-3])
def test_torchs_statistics_size_the_batches(monkeypatch, name, in_use, device, call_seconds):
    accelerator = Accelerator(in_use, call_seconds)
    accelerator.install(monkeypatch, name)
    map_batches(accelerator.step, range(2000), device=device)
    assert 90 <= max(accelerator.sizes) <= 103


def test_the_processs_memory_sizes_the_batches(python):
    program = """
import re, resource, time, gpu_headroom
data = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
resource.setrlimit(resource.RLIMIT_DATA, (data + (128 << 20), -1))
tried, done = [], []
time.perf_counter = lambda: 60.0 * len(tried)
def step(batch):
    tried.append(len(batch))
    work = b"x" * (len(batch) << 20)
    done.append(len(batch))
    return batch
gpu_headroom.map_batches(step, range(800))
print(tried == done, max(done))
"""
    never_failed, largest = python("-c", program).stdout.split()
    assert never_failed == "True" and 32 <= int(largest) < 128
