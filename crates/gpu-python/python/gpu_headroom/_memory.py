"""Readings of memory: torch's statistics for an accelerator, or else the process's."""

import ctypes
import gc
import re
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from gpu_headroom import _native

T = TypeVar("T")

# The bytes that a batch may use, and whether a limit sets that, as opposed to other processes.
Room = tuple[int, bool]

# torch's modules for them. ROCm goes by `cuda`.
_ACCELERATORS = ("cuda", "npu", "xpu")
# A context and the vendor's libraries take memory outside the allocator. More is someone else's.
_OWN_OVERHEAD = 3 << 29
# Readings are spaced so that they take at most this share of the time.
_TIME_SHARE = 0.02

_malloc_trim: Callable[[ctypes.c_size_t], int] | None
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


def _backends() -> list[Any]:
    """torch's accelerator modules, if the program has imported it."""
    torch = sys.modules.get("torch")
    # torch takes microseconds to say that it lacks an attribute.
    names = vars(torch) if torch else {}
    return [names[name] for name in _ACCELERATORS if name in names]


def has_accelerator() -> bool:
    return any(backend.is_available() for backend in _backends())


def release_cached_memory() -> None:
    """Collects reference cycles, and has the allocators give back what they hold idle."""
    gc.collect()
    for backend in _backends():
        if backend.is_initialized():
            backend.empty_cache()
    _trim_heap()


def _trim_heap() -> None:
    if _malloc_trim is not None:
        _malloc_trim(ctypes.c_size_t(0))


class _Host:
    def room(self) -> Room:
        free, total = _native.host_memory()
        # Passing a resource limit is an error. Passing any other may be a kill.
        limits = (resource.RLIMIT_DATA, resource.RLIMIT_AS)
        return free, any(resource.getrlimit(limit)[0] == total for limit in limits)

    def reset_peak(self) -> int:
        # Memory that malloc holds idle would serve the call without showing in its peak.
        _trim_heap()
        Path("/proc/self/clear_refs").write_bytes(b"5")
        return self.peak()

    def peak(self) -> int:
        """Less the pages of mapped files, which the kernel can drop."""
        status = Path("/proc/self/status").read_bytes()
        kibibytes = dict(re.findall(rb"(VmHWM|RssFile):\s*(\d+)", status))
        return (int(kibibytes[b"VmHWM"]) - int(kibibytes[b"RssFile"])) << 10

    def synchronize(self) -> None:
        pass


class _Accelerator:
    def __init__(self, backend: Any, index: int) -> None:
        self._backend, self._index = backend, index

    def room(self) -> Room:
        free, total = self._backend.mem_get_info(self._index)
        reserved = self._backend.memory_reserved(self._index)
        fraction = getattr(self._backend, "get_per_process_memory_fraction", lambda _: 1.0)
        budget, reachable = int(total * fraction(self._index)), free + reserved
        available = min(budget, reachable) - self._backend.memory_allocated(self._index)
        return max(available, 0), budget <= reachable + _OWN_OVERHEAD

    def reset_peak(self) -> int:
        self._backend.reset_peak_memory_stats(self._index)
        return self.peak()

    def peak(self) -> int:
        return int(self._backend.max_memory_allocated(self._index))

    def synchronize(self) -> None:
        self._backend.synchronize(self._index)


def _named_accelerator(device: str) -> _Accelerator | None:
    kind, _, index = device.partition(":")
    if kind == "cpu":
        return None
    backend: Any = getattr(sys.modules.get("torch"), kind, None) if kind in _ACCELERATORS else None
    if backend is None or not backend.is_available() or not re.fullmatch(r"\d*", index):
        raise ValueError(f"device must be 'cpu' or an accelerator that torch has, not {device!r}")
    return _Accelerator(backend, int(index) if index else backend.current_device())


class Meter:
    """Reads the memory of `device`. With none, that is the host's until torch uses an accelerator.

    `on_accelerator` is called once, before the first reading of an accelerator.
    """

    def __init__(self, device: str | None, on_accelerator: Callable[[], None]) -> None:
        self._source: _Host | _Accelerator = _Host()
        self._is_looking, self._on_accelerator = device is None, on_accelerator
        self._room: Room | None = None
        self._due = self._cost = 0.0
        self._is_fresh = False
        self._base: int | None = None
        self._largest = 0
        if device is not None and (named := _named_accelerator(device)):
            self._move_to(named)

    def room(self) -> Room | None:
        self._look_for_accelerator()
        self._is_fresh = time.perf_counter() >= self._due
        if self._is_fresh:
            self._room = self._read(self._source.room)
        return self._room

    def expire(self) -> None:
        """Makes the next reading a new one, however recent the last."""
        self._due = 0.0

    def begin_call(self, size: int) -> None:
        is_news = self._is_fresh or size > self._largest
        self._base = self._read(self._source.reset_peak) if is_news else None
        self._largest = max(self._largest, size)

    def synchronize(self) -> None:
        """Waits for the call's queued work, which may be where it fails."""
        self._look_for_accelerator()
        self._source.synchronize()

    def end_call(self) -> int | None:
        """The most bytes that the call used, if it was measured."""
        peak = None if self._base is None else self._read(self._source.peak)
        if self._cost:
            self._due, self._cost = time.perf_counter() + self._cost / _TIME_SHARE, 0.0
        return None if peak is None or self._base is None else max(peak - self._base, 0)

    def _look_for_accelerator(self) -> None:
        for backend in _backends() if self._is_looking else ():
            if backend.is_initialized():
                self._move_to(_Accelerator(backend, backend.current_device()))
                return

    def _move_to(self, accelerator: _Accelerator) -> None:
        self._source, self._is_looking, self._largest = accelerator, False, 0
        self._base, self._due, self._cost = None, 0.0, 0.0
        self._on_accelerator()

    def _read(self, reading: Callable[[], T]) -> T | None:
        """A job can do without readings, and some sandboxes and allocators give none."""
        start = time.thread_time()
        try:
            return reading()
        except (OSError, RuntimeError, KeyError):
            return None
        finally:
            self._cost += time.thread_time() - start


class NoMeter(Meter):
    """For a policy that goes by outcomes alone."""

    def __init__(self) -> None:
        super().__init__("cpu", lambda: None)

    def _read(self, reading: Callable[[], T]) -> T | None:
        return None
