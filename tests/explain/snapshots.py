#!/usr/bin/env python3
"""Makes snapshots in PyTorch's layout from imagined jobs. As a program, writes them to a folder."""

import pickle
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

Record = dict[str, Any]
Frames = list[Record]

MIB = 1 << 20
GIB = 1 << 30
TORCH = "/venv/lib/python3.12/site-packages/torch"


def frame(file: str, line: int, name: str) -> Record:
    return {"name": name, "filename": file, "line": line}


@dataclass
class Segment:
    address: int
    size: int
    block: Record | None = None


@dataclass
class Device:
    """A caching allocator that keeps one block in each segment, and records its history."""

    capacity: int
    copy_frames: Callable[[Frames], Frames] = list
    events: list[Record] = field(default_factory=list)
    busy: dict[int, Segment] = field(default_factory=dict)
    idle: list[Segment] = field(default_factory=list)
    reserved: int = 0
    next_address: int = 0x7F00_0000_0000

    def record(self, action: str, size: int, frames: Frames, **more: int) -> None:
        time_us = 1_700_000_000_000_000 + 40 * len(self.events)
        event = {"action": action, **more, "size": size, "stream": 0, "time_us": time_us}
        self.events.append({**event, "frames": self.copy_frames(frames)})

    def alloc(self, size: int, frames: Frames) -> int:
        fitting = (segment for segment in self.idle if size <= segment.size < size + 2 * MIB)
        segment = next(fitting, None) or self.grow(size, frames)
        self.idle.remove(segment)
        segment.block = {"requested_size": size, "frames": frames}
        self.busy[segment.address] = segment
        self.record("alloc", size, frames, addr=segment.address)
        return segment.address

    def grow(self, size: int, frames: Frames) -> Segment:
        segment = Segment(self.next_address, size + -size % (2 * MIB))
        while self.idle and self.reserved + segment.size > self.capacity:
            spare = self.idle.pop()
            self.reserved -= spare.size
            self.record("segment_free", spare.size, frames, addr=spare.address)
        if self.reserved + segment.size > self.capacity:
            self.record("oom", size, frames, device_free=self.capacity - self.reserved)
            raise MemoryError
        self.next_address += segment.size
        self.reserved += segment.size
        self.idle.append(segment)
        self.record("segment_alloc", segment.size, frames, addr=segment.address)
        return segment

    def free(self, address: int) -> None:
        segment = self.busy.pop(address)
        assert segment.block
        for action in ("free_requested", "free_completed"):
            size, frames = segment.block["requested_size"], segment.block["frames"]
            self.record(action, size, frames, addr=address)
        segment.block = None
        self.idle.append(segment)

    def snapshot(self) -> Record:
        def describe(segment: Segment) -> Record:
            state = "active_allocated" if segment.block else "inactive"
            block = {"address": segment.address, "size": segment.size, "state": state}
            return {
                "device": 0,
                "address": segment.address,
                "total_size": segment.size,
                "stream": 0,
                "segment_pool_id": (0, 0),
                "is_expandable": False,
                "blocks": [block | (segment.block or {})],
            }

        segments = [describe(segment) for segment in [*self.busy.values(), *self.idle]]
        return {"segments": segments, "device_traces": [self.events]}


def train(device: Device, steps: int, layers: int = 12, leak: int = 0, depth: int = 0) -> Record:
    """Trains on batches of varying length until memory runs out, keeping `leak` bytes a step."""
    lengths = random.Random(1)
    outer = [frame(f"{TORCH}/utils/wrap.py", 300 + n, "wrapper") for n in range(depth)]

    def main(line: int) -> Frames:
        return [frame("train.py", line, "main"), *outer]

    def layer(line: int, name: str) -> Frames:
        call = frame(f"{TORCH}/nn/modules/module.py", 1750, "_call_impl")
        return [frame("model.py", line, name), call, call, *main(52)]

    attention, mlp, norm = layer(31, "attention"), layer(58, "mlp"), layer(74, "norm")
    backward = [frame(f"{TORCH}/_tensor.py", 648, "backward"), *main(54)]
    batch, logits = main(49), main(57)
    try:
        for stack in (main(18), main(23), main(23)):
            for _ in range(layers):
                device.alloc(144 * MIB, stack)
        for _ in range(steps):
            unit = lengths.randrange(768, 1025, 128) * 96 * 1024
            inputs, saved = device.alloc(unit // 8, batch), []
            for _ in range(layers):
                scratch = device.alloc(unit, norm)
                saved.append([device.alloc(4 * unit, attention), device.alloc(3 * unit, mlp)])
                device.free(scratch)
            if leak:
                device.alloc(leak, logits)
            gradients = []
            for activations in reversed(saved):
                gradients.append(device.alloc(144 * MIB, backward))
                for address in activations:
                    device.free(address)
            for address in [*gradients, inputs]:
                device.free(address)
    except MemoryError:
        pass
    return device.snapshot()


def healthy() -> Record:
    return train(Device(24 * GIB), steps=12)


def leaking() -> Record:
    return train(Device(24 * GIB), steps=100, leak=786 * MIB)


def named(names: list[str]) -> Record:
    """One block for each name, which serves as file and function, and then a failure."""
    device = Device(4 * MIB * len(names))
    for line, name in zip(count(1), names):
        device.alloc(4 * MIB, [frame(name, line, name)])
    return train(device, steps=0)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    tiny = train(Device(2 * GIB), steps=9, layers=1, leak=200 * MIB)
    for name, snapshot in {"healthy": healthy(), "leak": leaking(), "tiny": tiny}.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(snapshot))
