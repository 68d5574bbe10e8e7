"""The figures of an accelerator, from whoever allocates on it. None of them is ever reset."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from gpu_headroom._native import OWN_OVERHEAD

_SAMPLING_SECONDS = 0.002


class Gauge(Protocol):
    def room(self) -> tuple[int, bool]:
        """The bytes that a call may take, and whether nobody else holds the memory."""

    def begin(self) -> None: ...

    def end(self) -> int | None:
        """The most that was taken since `begin`, if that is known."""


class _Allocator(Protocol):
    """One device, as a framework's allocator counts it."""

    def room(self) -> tuple[int, bool]: ...

    def live(self) -> int: ...

    def high_water_mark(self) -> int: ...


class TorchDevice:
    def __init__(self, backend: Any, index: int) -> None:
        self._backend, self._index = backend, index

    def room(self) -> tuple[int, bool]:
        free, total = self._backend.mem_get_info(self._index)
        fraction = getattr(self._backend, "get_per_process_memory_fraction", lambda _: 1.0)
        budget = int(total * fraction(self._index))
        reachable = free + self._backend.memory_reserved(self._index)
        return max(min(budget, reachable) - self.live(), 0), budget <= reachable + OWN_OVERHEAD

    def live(self) -> int:
        return int(self._backend.memory_allocated(self._index))

    def high_water_mark(self) -> int:
        return int(self._backend.max_memory_allocated(self._index))


class JaxDevice:
    def __init__(self, device: Any) -> None:
        self._stats = device.memory_stats

    def room(self) -> tuple[int, bool]:
        return max(self._stats()["bytes_limit"] - self.live(), 0), True

    def live(self) -> int:
        return int(self._stats()["bytes_in_use"])

    def high_water_mark(self) -> int:
        return int(self._stats()["peak_bytes_in_use"])


class Marks:
    """Measures the calls that raise an allocator's high-water mark, which a growing job's do.

    Of several devices it follows the one whose mark last rose most.
    """

    def __init__(self, devices: Sequence[_Allocator]) -> None:
        self._devices = devices
        self._busiest = max(devices, key=lambda device: device.live())
        self._before: list[tuple[int, int]] = []

    def room(self) -> tuple[int, bool]:
        return self._busiest.room()

    def begin(self) -> None:
        self._before = [(device.live(), device.high_water_mark()) for device in self._devices]

    def end(self) -> int | None:
        peak = None
        for device, (live, mark) in zip(self._devices, self._before, strict=False):
            if (now := device.high_water_mark()) > mark and now - live > (peak or 0):
                peak, self._busiest = now - live, device
        return peak


class Sampled:
    """Measures a call by how far a figure of `free` bytes falls while it runs."""

    def __init__(self, free: Callable[[], int]) -> None:
        self._free = free
        self._before = self._least = 0
        self._has_ended = threading.Event()
        self._thread: threading.Thread | None = None

    def room(self) -> tuple[int, bool]:
        return max(int(self._free()), 0), False

    def begin(self) -> None:
        self.end()
        self._before = self._least = int(self._free())
        self._has_ended.clear()
        self._thread = threading.Thread(target=self._sample, name="headroom-meter", daemon=True)
        self._thread.start()

    def end(self) -> int | None:
        thread, self._thread = self._thread, None
        if thread is None:
            return None
        self._has_ended.set()
        thread.join()
        return self._before - min(self._least, int(self._free()))

    def _sample(self) -> None:
        while not self._has_ended.wait(_SAMPLING_SECONDS):
            self._least = min(self._least, int(self._free()))
