"""Turning a job: each batch is made, run, undone if it failed, and reported.

The sizes, the retries and the end are all the Rust state machine's.
"""

import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from gpu_headroom._failures import add_note, drop_tracebacks, log
from gpu_headroom._native import Job, Stopped, Turn
from gpu_headroom._options import Options
from gpu_headroom._runner import Failure, Runner
from gpu_headroom._source import apply
from gpu_headroom._state import Modes
from gpu_headroom._undo import Snapshot

# Makes a batch of the job's handles on items.
Gather = Callable[[list[Any]], Any]
# Makes one result for each of a turn's items out of the step's output.
Finish = Callable[[Turn, Any], list[Any]]


class Calls:
    def __init__(
        self, job: Job, runner: Runner, options: Options, gather: Gather, finish: Finish
    ) -> None:
        self._job, self._runner, self._options = job, runner, options
        self._gather, self._finish = gather, finish
        self._snapshot: Snapshot | None = None
        self._helper: ThreadPoolExecutor | None = None
        self._ahead: tuple[list[int], Snapshot | None, Future[Any]] | None = None
        self._has_warned = False
        self.failed_item: int | None = None

    def close(self) -> None:
        """Lets go of the runner now, since a traceback may keep this object for long."""
        del self._runner, self._finish
        self._discard_ahead()
        if self._helper is not None:
            self._helper.shutdown()

    def take_turn(self) -> bool | None:
        """Whether the job is done, or `None` while it has work. Raises the error that ends it."""
        turn = self._job.next(self._runner.room())
        if isinstance(turn, bool):
            return turn
        if isinstance(turn, Stopped):
            self.failed_item = turn.item
            raise _error_of(turn)
        if isinstance(turn, float):
            if turn and not self._has_warned:
                log.warning("not even the smallest batch can run; waiting")
                self._has_warned = True
            time.sleep(turn)
        else:
            self._run(turn)
        return None

    def _run(self, turn: Turn) -> None:
        called = self._runner.call(lambda: self._make_batch(turn), turn)
        snapshot, self._snapshot = self._snapshot, None
        if isinstance(called, Failure):
            self._failed(turn, called, snapshot)
            return
        results = turn.items if turn.is_witness else self._finish(turn, called.output)
        if turn.is_witness and snapshot is not None:
            snapshot.restore()
        self._job.succeeded(results, called.seconds, called.peaks)

    def _failed(self, turn: Turn, failure: Failure, snapshot: Snapshot | None) -> None:
        log.info("a batch of %d failed: %s", len(turn.indices), failure.verdict.class_)
        ran_out = self._job.failed(*failure)
        self._discard_ahead()
        may_recur = failure.verdict.class_ == "other" and self._options.on_error != "raise"
        is_halved = may_recur and len(turn.indices) > 1
        if ran_out or is_halved or self._options.on_error == "skip":
            drop_tracebacks(failure.error, sys.exc_info()[1])
        if ran_out:
            self._runner.release()
        if snapshot is not None and (ran_out or is_halved):
            try:
                snapshot.restore()
            except Exception as error:
                if ran_out:
                    raise error from failure.error
                raise failure.error from failure.error.__cause__

    def _make_batch(self, turn: Turn) -> Any:
        """With `prepare`, this also starts on the batch that is likely to come next."""
        prepare = self._options.prepare
        if self._ahead is not None and self._ahead[0] == turn.indices:
            (_, self._snapshot, prepared), self._ahead = self._ahead, None
            batch = prepared.result()
        else:
            self._discard_ahead()
            batch, self._snapshot = self._gathered(turn.items, turn.padded_size)
            batch = batch if prepare is None else apply(prepare, batch)
        if prepare is not None and (ahead := self._job.foresee())[0]:
            indices, handles = ahead
            is_padded_alike = not self._options.pad or len(indices) == turn.padded_size
            if is_padded_alike:
                self._helper = self._helper or ThreadPoolExecutor(1, "headroom-prepare")
                raw, snapshot = self._gathered(handles, len(handles))
                self._ahead = indices, snapshot, self._helper.submit(_under, Modes(), prepare, raw)
        return batch

    def _gathered(self, handles: list[Any], size: int) -> tuple[Any, Snapshot | None]:
        batch = self._gather(handles + handles[-1:] * (size - len(handles)))
        is_exposed = self._runner.shares_items or self._options.prepare is not None
        return batch, Snapshot(batch) if is_exposed and self._options.restore else None

    def _discard_ahead(self) -> None:
        if self._ahead is not None:
            (_, snapshot, prepared), self._ahead = self._ahead, None
            wait([prepared])
            if snapshot is not None:
                snapshot.restore()


def _under(modes: Modes, prepare: Callable[[Any], Any], batch: Any) -> Any:
    with modes.on_this_thread():
        return apply(prepare, batch)


def _error_of(stop: Stopped) -> BaseException:
    error = stop.error or RuntimeError("the job stopped")
    add_note(error, f"gpu_headroom: {stop.reason}")
    vars(error)["failed_item"] = stop.item
    return error
