"""Where a step runs. A runner calls and reports, and decides nothing."""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

from gpu_headroom._columns import height
from gpu_headroom._memory import Meter, Peaks, Room, release_cached_memory
from gpu_headroom._native import Turn, Verdict, Worker
from gpu_headroom._options import Options
from gpu_headroom._rows import compact
from gpu_headroom._source import apply
from gpu_headroom._state import Randomness
from gpu_headroom._stderr import Watch


class Success(NamedTuple):
    output: Any
    seconds: float
    peaks: Peaks | None


class Failure(NamedTuple):
    error: Exception
    verdict: Verdict
    worker: Worker | None = None


class Runner(Protocol):
    #: Whether the step is given the caller's own objects, and not copies.
    shares_items: bool

    def room(self) -> Room | None: ...

    def call(self, make_batch: Callable[[], Any], turn: Turn) -> Success | Failure: ...

    def release(self) -> None:
        """Gives back cached memory, after a call has run out."""


class Step:
    """The user's function, with what its `setup` builds once in each process."""

    def __init__(self, fn: Callable[..., Any], setup: Callable[[], Any] | None) -> None:
        self._fn, self._setup = fn, setup
        self._built: tuple[Any, ...] = ()

    def __reduce__(self) -> tuple[type["Step"], tuple[Any, ...]]:
        return Step, (self._fn, self._setup)

    def build(self) -> None:
        if self._setup is not None and not self._built:
            self._built = (self._setup(),)

    def call_plainly(self, batch: Any) -> Any:
        self.build()
        return apply(self._fn, batch, *self._built)

    def __call__(self, batch: Any, meter: Meter) -> Any:
        """The output once it is ready, holding none of the call's other memory."""
        output = self.call_plainly(batch)
        is_whole = isinstance(output, Mapping | tuple | str | bytes) or height(output) is not None
        if isinstance(output, Iterable) and not is_whole and not hasattr(output, "shape"):
            output = list(output)
        output = compact(output)
        meter.synchronize()
        return output


class InProcess:
    """Runs the step on this thread. `undoes_draws` if no other thread draws random numbers."""

    shares_items = True

    def __init__(self, step: Step, options: Options, watch: Watch, *, undoes_draws: bool) -> None:
        step.build()
        self._step, self._watch, self._undoes_draws = step, watch, undoes_draws
        self._meter = Meter(options.device_name, options.meter)
        self._room: Room | None = None

    def room(self) -> Room | None:
        self._room = self._meter.room()
        return self._room

    def call(self, make_batch: Callable[[], Any], turn: Turn) -> Success | Failure:
        randomness = Randomness() if self._undoes_draws else None
        called: Success | Failure | None = None
        with self._watch:
            self._watch.begin_call()
            if turn.is_news:
                self._meter.begin_call(is_alone=turn.padded_size == 1)
            start = time.perf_counter()
            try:
                output = self._step(make_batch(), self._meter)
                called = Success(output, time.perf_counter() - start, None)
            except Exception as error:
                called = Failure(error, self._watch.judge(error))
            finally:
                has_failed = not isinstance(called, Success)
                peaks = self._meter.end_call(has_failed=has_failed) if turn.is_news else None
        if randomness is not None and (has_failed or turn.is_witness):
            randomness.restore()
        try:
            return called._replace(peaks=peaks) if isinstance(called, Success) else called
        finally:
            del called  # The traceback holds this frame.

    def release(self) -> None:
        before = _tightest(self._room)
        release_cached_memory(thoroughly=False)
        if _tightest(self._meter.room()) < 0.9 * before:
            release_cached_memory()


def _tightest(room: Room | None) -> int:
    return min((it for it in (room[0], room[2]) if it is not None), default=0) if room else 0
