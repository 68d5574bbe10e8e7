"""How many rows to run at once: the shared sizer's answer, from readings of the model's device."""

import contextlib
import math
import os
import weakref
from collections.abc import Iterator

import torch

from gpu_headroom._host import fenced, off_the_heap
from gpu_headroom._memory import Meter, Peaks
from gpu_headroom._native import Sizer, Verdict
from gpu_headroom.torch._batch import Batch

# Meters share a cgroup's room out among them, and training and evaluation only take turns.
_meters: weakref.WeakValueDictionary[tuple[int, torch.device], Meter] = (
    weakref.WeakValueDictionary()
)


def _meter_of(device: torch.device) -> Meter:
    if (meter := _meters.get((os.getpid(), device))) is None:
        name = str(device) if device.type in ("cpu", "cuda", "npu", "xpu") else None
        meter = _meters[os.getpid(), device] = Meter(name)
    return meter


class Sizing:
    """Until a batch has had to be split, each runs whole and nothing is measured."""

    def __init__(self, device: torch.device, max_size: int | None, patience: float | None) -> None:
        self._is_host = device.type == "cpu"
        self._meter = _meter_of(device)
        self._sizer = Sizer(max_size=max_size, patience=0.0)
        # Another process may give an accelerator's memory back. Waiting for the host's rarely pays.
        self._patience = 1.0 if patience is None and self._is_host else patience
        self._room = self._meter.room()
        self._peak: Peaks | None = None
        self._asked, self._most_fitted, self._fewest_failed = 1, 0, math.inf
        self.is_engaged = max_size is not None

    def read(self) -> None:
        if self.is_engaged or self.fatal_room is not None:
            self._room = self._meter.room()

    @property
    def fatal_room(self) -> int | None:
        """This rank's bytes under a limit that kills, if the model's memory is under one."""
        if self._room is None or not self._is_host:
            return None
        _, _, fatal, ample = self._room
        return fatal if ample is None else None

    @property
    def room(self) -> int | None:
        rooms = [self._room[0], self.fatal_room] if self._room else []
        return min((room for room in rooms if room is not None), default=None)

    def size(self, batch: Batch) -> int:
        if not self.is_engaged:
            self._asked = batch.rows
            return batch.rows
        size = self._sizer.next([batch.length] * batch.rows, self._room)
        # Where no size is left, a single row is still worth a try, and then a cure.
        self._asked = size if isinstance(size, int) else 1
        return self._asked

    @contextlib.contextmanager
    def measuring(self, always: bool = False) -> Iterator[None]:
        self._peak = None
        if not (always or self.is_engaged):
            yield
            return
        self._meter.begin_call()
        try:
            yield
            self._meter.synchronize()
        except BaseException:
            self._meter.end_call(has_failed=True)
            raise
        self._peak = self._meter.end_call()

    @property
    def peak(self) -> int | None:
        """Of the last pass that was measured."""
        return next((peak for peak in self._peak or () if peak is not None), None)

    def succeeded(self, batch: Batch, size: int, seconds: float) -> None:
        self._most_fitted = max(self._most_fitted, size * batch.length)
        # Even slices may be smaller than it asked for, and it would never go on to the next size.
        is_asked = size == math.ceil(batch.rows / math.ceil(batch.rows / self._asked))
        scale = self._asked / size if is_asked else 1
        peak, host_peak = (peak and int(peak * scale) for peak in self._peak or (None, None))
        # Of one slice a step it would learn slowly. Of all, it would dare to fail too often.
        for _ in range(1 if size == batch.rows else 2):
            credited = round(size * scale)
            self._sizer.succeeded(credited, batch.length, seconds * scale, (peak, host_peak))

    def failed(self, size: int, length: int, seconds: float, verdict: Verdict) -> None:
        self.is_engaged, self._fewest_failed = True, min(self._fewest_failed, size * length)
        if size > 1:
            self._sizer.failed(size, length, seconds, verdict)

    def last_resort(self) -> "Patience":
        return Patience(Sizer(max_size=1, patience=self._patience), self._meter)

    @contextlib.contextmanager
    def guarded(self, values: float) -> Iterator[None]:
        """Around a pass on so many values at once, whose running out must do no harm."""
        is_limited = self._is_host and self._room is not None and self._room[3] is None
        with contextlib.ExitStack() as stack:
            if is_limited and values > min(self._most_fitted, self._fewest_failed / 2):
                stack.enter_context(off_the_heap())
            if (room := self.fatal_room) is not None:
                stack.enter_context(fenced(room))
            yield


class Patience:
    """How long to wait for memory, once nothing else is left to try."""

    def __init__(self, sizer: Sizer, meter: Meter) -> None:
        self._sizer, self._meter = sizer, meter

    def wait_after(self, seconds: float, verdict: Verdict) -> float | None:
        """`None` is the time to give up."""
        self._sizer.failed(1, 1, seconds, verdict)
        answer = self._sizer.next([1], self._meter.room())
        return 0.0 if isinstance(answer, int) else answer
