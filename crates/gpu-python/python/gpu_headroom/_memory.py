"""Readings of memory, on the host and on the accelerator in use, and giving cached memory back."""

import contextlib
import gc
import re
import sys
import time
from collections.abc import Callable
from typing import Any

from gpu_headroom import _native
from gpu_headroom._gauges import Gauge, JaxDevice, Marks, Sampled, TorchDevice
from gpu_headroom._host import fenced

Room = tuple[int | None, bool, int | None, int | None]
Peaks = tuple[int | None, int | None]

# torch's modules for accelerators. ROCm goes by `cuda`.
_ACCELERATORS = ("cuda", "npu", "xpu")
# Some sandboxes and allocators give no readings, and a job can do without.
_NO_READING = (OSError, RuntimeError, KeyError, TypeError)
_ANY_AMOUNT = (1 << 64) - 1
# A full collection walks every result so far, so it may take only this share of the time.
_COLLECTING_SHARE = 0.1


def _backends() -> dict[str, Any]:
    """torch's accelerator modules, if the program has imported it."""
    torch = sys.modules.get("torch")
    # torch takes microseconds to say that it lacks an attribute.
    names = vars(torch) if torch else {}
    return {name: names[name] for name in _ACCELERATORS if name in names}


def has_accelerator() -> bool:
    return any(backend.is_available() for backend in _backends().values())


def devices_in_use() -> list[tuple[str, int]]:
    """Where torch holds memory. That need not be its current device, which may have no context."""
    return [
        (name, index)
        for name, backend in _backends().items()
        if backend.is_initialized()
        for index in range(getattr(backend, "device_count", lambda: 1)())
        if backend.memory_reserved(index) > 0
    ]


class _Collector:
    """Frees the reference cycles of a failed call, at a cost that does not grow with the job."""

    def __init__(self) -> None:
        self._due = 0.0

    def collect(self, *, is_needed: bool) -> None:
        start = time.process_time()
        if is_needed or start >= self._due:
            gc.collect()
            self._due = start + (time.process_time() - start) / _COLLECTING_SHARE
        else:
            gc.collect(1)


_collector = _Collector()


def release_cached_memory(*, thoroughly: bool = True) -> None:
    """Collects reference cycles, and has the allocators give back what they hold idle."""
    _collector.collect(is_needed=thoroughly)
    for backend in _backends().values():
        if backend.is_initialized():
            backend.empty_cache()
    _native.release_heap()


class Meter:
    """Reads the host's memory, and that of `device`: by default whichever the step comes to use.

    `free` replaces the device's figures with the user's.
    """

    def __init__(self, device: str | None, free: Callable[[], int] | None = None) -> None:
        self._host = _native.HostMeter()
        self._is_looking = device is None and free is None
        self._torch_devices: list[tuple[str, int]] = []
        self._gauge: Gauge | None = None
        self._belt = _Belt()
        if free is not None:
            self._gauge = Sampled(free)
        elif device is not None and device != "cpu":
            self._gauge = self._named(device)

    def room(self) -> Room | None:
        self._look_for_accelerator()
        host = self._host.room()
        if self._gauge is not None:
            with contextlib.suppress(*_NO_READING):
                return *self._gauge.room(), host and host[2], _ANY_AMOUNT
        return host and self._belt.adjust(host)

    def begin_call(self, *, is_alone: bool = False) -> None:
        """`is_alone` says that the batch is of one item."""
        self._belt.fasten(is_alone=is_alone)
        self._host.begin()
        if self._gauge is not None:
            with contextlib.suppress(*_NO_READING):
                self._gauge.begin()

    def synchronize(self) -> None:
        """Waits for the call's queued work, which may be where it fails."""
        self._look_for_accelerator()
        for name, index in self._torch_devices:
            _backends()[name].synchronize(index)

    def end_call(self, *, has_failed: bool = False) -> Peaks:
        """The most that the call took, under the limit that refuses and the one that kills."""
        peak, host_peak = self._host.end()
        self._belt.unfasten(None if has_failed else host_peak)
        if self._gauge is not None:
            peak = None
            with contextlib.suppress(*_NO_READING):
                peak = self._gauge.end()
        return peak, host_peak

    def _look_for_accelerator(self) -> None:
        if not self._is_looking:
            return
        if (devices := devices_in_use()) and devices != self._torch_devices:
            self._gauge = self._follow(devices)
        elif self._gauge is None and (jax_devices := _jax_accelerators()):
            self._gauge = Marks([JaxDevice(device) for device in jax_devices])

    def _follow(self, devices: list[tuple[str, int]]) -> Gauge:
        self._torch_devices = devices
        return Marks([TorchDevice(_backends()[name], index) for name, index in devices])

    def _named(self, device: str) -> Gauge:
        kind, _, index = device.partition(":")
        backend = _backends().get(kind)
        if backend is not None and backend.is_available() and re.fullmatch(r"\d*", index):
            return self._follow([(kind, int(index) if index else backend.current_device())])
        try:
            return Sampled(_native.Device(device).free)
        except (ValueError, RuntimeError) as error:
            message = f"device must be 'cpu' or an accelerator that is there, not {device!r}"
            raise ValueError(message) from error


def _jax_accelerators() -> list[Any]:
    """Asking JAX for its devices would start them, so they are listed only once it has."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    if bridge is None or not getattr(bridge, "backends_are_initialized", bool)():
        return []
    return [device for device in bridge.local_devices() if device.platform != "cpu"]


class _Belt:
    """Lets a job find out whether a cost is fixed, where the test could otherwise kill it.

    If one item takes over half of a cgroup's room, two may take no more, or twice that. So the
    larger batch is tried under a resource limit, which turns the kill into an error.
    """

    def __init__(self) -> None:
        self._alone_peaks = [0, 0]
        self._room: int | None = None
        self._has_dared = self._is_alone = False
        self._fence = contextlib.ExitStack()

    def adjust(self, room: Room) -> Room:
        _, _, fatal, ample = room
        is_stuck = fatal is not None and ample is None and 2 * min(self._alone_peaks) > fatal
        self._room = fatal if is_stuck and not self._has_dared else None
        return room if self._room is None else (self._room, True, None, None)

    def fasten(self, *, is_alone: bool) -> None:
        self._is_alone = is_alone
        if self._room is not None and not is_alone:
            self._fence.enter_context(fenced(self._room))

    def unfasten(self, peak: int | None) -> None:
        self._fence.close()
        if peak is not None:
            self._has_dared |= self._room is not None
            self._alone_peaks = [self._alone_peaks[1], peak if self._is_alone else 0]
