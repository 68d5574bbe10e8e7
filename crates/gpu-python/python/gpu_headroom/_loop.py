"""The driver of a job. The sizes, the retries and the end are all the Rust state machine's."""

import logging
import time
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from gpu_headroom._memory import Meter, Room, has_accelerator
from gpu_headroom._native import Job, Stopped
from gpu_headroom._stderr import Watch

log = logging.getLogger("gpu_headroom")

Step = Callable[[Any], Any]


class Runner(Protocol):
    """Where a job's step runs."""

    failure: BaseException | None

    def room(self) -> Room | None: ...

    def run(self, job: Job, batch: Any, size: int) -> None:
        """Calls the step, and tells the job how that went."""


def drive(
    job: Job,
    runner: Runner,
    gather: Callable[[list[Any]], Any],
    keep_going: Callable[[int], bool] | None = None,
) -> None:
    """Runs the job, or raises the error that ended it.

    `gather` makes a batch of the job's items. `keep_going` is told how many are settled.
    """
    has_warned = False
    try:
        while (turn := job.next(runner.room())) is not None:
            if isinstance(turn, list):
                runner.run(job, gather(turn), len(turn))
                if keep_going is not None and not keep_going(job.settled):
                    break
            else:
                if not has_warned:
                    log.warning("not even the smallest batch fits; waiting for memory")
                has_warned = True
                time.sleep(turn)
        return
    except Stopped as stop:
        error = runner.failure or RuntimeError("the job stopped")
        error.add_note(f"gpu_headroom: {stop}")
    raise error


def default_patience() -> float | None:
    """Another process may give an accelerator's memory back. Waiting for the host's rarely pays."""
    return None if has_accelerator() else 1.0


def call(step: Step, batch: Any, meter: Meter) -> tuple[list[Any], float]:
    """The step's results, once its device work has completed, and the seconds that took."""
    start = time.perf_counter()
    returned = step(batch)
    meter.synchronize()
    seconds = time.perf_counter() - start
    # These could be listed too, and might even be of the right length.
    if type(returned) is not list and (
        isinstance(returned, str | bytes | Mapping | None) or hasattr(returned, "columns")
    ):
        kind = type(returned).__name__
        raise TypeError(f"the step must return one result for each item, and returned a {kind}")
    return list(returned), seconds


class InProcess:
    """Runs the step here, under `watch`."""

    def __init__(self, step: Step, watch: Watch, meter: Meter) -> None:
        self._step, self._watch, self._meter = step, watch, meter
        self.failure: BaseException | None = None

    def room(self) -> Room | None:
        return self._meter.room()

    def run(self, job: Job, batch: Any, size: int) -> None:
        self._watch.begin_call()
        self._meter.begin_call(size)
        start = time.perf_counter()
        try:
            results, seconds = call(self._step, batch, self._meter)
        except Exception as error:
            seconds, verdict = time.perf_counter() - start, self._watch.judge(error)
            if not verdict.smaller_batch_can_help:
                raise
            log.info("a batch of %d failed: %s", size, verdict)
            job.failed(verdict, seconds)
            self.failure = error
            self._watch.release(error)
            self._meter.expire()
        else:
            job.succeeded(results, seconds, self._meter.end_call())
