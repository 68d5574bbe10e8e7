"""Batches follow an accelerator's readings, so that a job reaches the limit and not past it."""

import sys
import threading
import types

import pytest
import torch
from failures import OUT_OF_MEMORY

from gpu_headroom import map_batches

MIB = 1 << 20


class Accelerator:
    """1 GiB, of which the model takes 200 MiB and an item 8."""

    def __init__(self, in_use=True):
        self.in_use, self.peak, self.sizes = in_use, 200 * MIB, []

    def step(self, batch):
        self.in_use = True
        self.sizes.append(len(batch))
        if len(batch) > 103:
            raise torch.OutOfMemoryError(OUT_OF_MEMORY)
        self.peak = max(self.peak, (200 + 8 * len(batch)) * MIB)
        return batch

    def as_torch_module(self, used):
        """Only the device `used` may be touched. There is no way to reset its statistics."""

        def on_used(value):
            return lambda index: value() if index == used else pytest.fail("the wrong device")

        return types.SimpleNamespace(
            is_available=lambda: True,
            is_initialized=lambda: self.in_use,
            current_device=lambda: 0,
            device_count=lambda: 2,
            empty_cache=lambda: None,
            memory_reserved=lambda index: 500 * MIB * (index == used),
            synchronize=on_used(lambda: None),
            mem_get_info=on_used(lambda: (524 * MIB, 1024 * MIB)),
            memory_allocated=on_used(lambda: 200 * MIB),
            max_memory_allocated=on_used(lambda: self.peak),
        )


@pytest.mark.parametrize(
    ("name", "in_use", "device", "used"),
    [("cuda", True, None, 1), ("npu", False, None, 0), ("npu", False, "npu:1", 1)],
)
def test_torchs_statistics_size_the_batches(monkeypatch, name, in_use, device, used):
    accelerator = Accelerator(in_use)
    monkeypatch.setattr(torch, name, accelerator.as_torch_module(used), raising=False)
    map_batches(accelerator.step, range(2000), device=device)
    assert 90 <= max(accelerator.sizes) <= 103


def test_so_do_jaxs(monkeypatch):
    def stats():
        in_use = {"bytes_in_use": 200 * MIB, "peak_bytes_in_use": accelerator.peak}
        return {"bytes_limit": 1024 * MIB, **in_use}

    accelerator, device = Accelerator(), types.SimpleNamespace(platform="gpu", memory_stats=stats)
    bridge = types.SimpleNamespace(
        backends_are_initialized=lambda: True, local_devices=lambda: [device]
    )
    monkeypatch.setitem(sys.modules, "jax._src.xla_bridge", bridge)
    map_batches(accelerator.step, range(2000))
    assert 90 <= max(accelerator.sizes) <= 103


def test_so_does_a_meter_of_the_users():
    accelerator = Accelerator()

    def lazily(batch):
        accelerator.step(batch)
        held.append(8 * MIB * len(batch))
        return batch

    def free():
        # The sample after the call sees its memory, and the next one sees it gone.
        is_sampler = threading.current_thread() is not threading.main_thread()
        return 824 * MIB - (held.pop() if held and not is_sampler else 0)

    held = []
    map_batches(lazily, range(2000), meter=free)
    assert 90 <= max(accelerator.sizes) <= 103
