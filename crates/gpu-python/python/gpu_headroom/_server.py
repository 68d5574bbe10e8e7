"""The thread that runs submitted items in batches."""

import asyncio
import collections
import contextlib
import dataclasses
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any, NamedTuple

from gpu_headroom._calls import Calls
from gpu_headroom._native import Job, Sizer, Turn
from gpu_headroom._options import Options
from gpu_headroom._results import Splitter
from gpu_headroom._runner import Runner
from gpu_headroom._source import SORTING_WINDOW, Measure
from gpu_headroom._state import Modes

# The thread ends after this long with no request, so a batcher that is dropped is freed.
_IDLE_SECONDS = 30.0
# A job lists what it has skipped, so an endless one is renewed now and then.
_SKIPS_BEFORE_RENEWAL = 1024


class _Request(NamedTuple):
    item: Any
    length: float
    key: int
    answer: Future[Any]


class Server:
    def __init__(self, options: Options, sizer: Sizer, make_runner: Callable[[], Runner]) -> None:
        if not (options.lengths is None or callable(options.lengths)):
            raise TypeError("submit needs lengths to be a function of the item")
        # A lone request cannot wait for company, and a bad one must fail alone.
        self._options = dataclasses.replace(options, on_error="skip", max_skipped=None, min_size=1)
        self._sizer, self._make_runner = sizer, make_runner
        self._measure = Measure(options.lengths, options)
        self._splitter = Splitter()
        self._changed = threading.Condition()
        self._inbox: collections.OrderedDict[Future[Any], _Request] = collections.OrderedDict()
        self._unanswered = 0
        self._thread: threading.Thread | None = None
        self._is_closed = False
        # The thread's own: the requests in its job, by their index there.
        self._taken: dict[int, _Request] = {}

    async def submit(self, item: Any) -> Any:
        request = _Request(item, self._measure.length(item), self._measure.key(item), Future())
        with self._changed:
            if self._unanswered >= self._options.queue_limit:
                raise asyncio.QueueFull(f"{self._unanswered} requests are already waiting")
            self._unanswered += 1
            self._inbox[request.answer] = request
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._serve, args=(Modes(),), name="headroom-server", daemon=True
                )
                self._thread.start()
            self._changed.notify()
        request.answer.add_done_callback(self._forget)
        return await asyncio.wrap_future(request.answer)

    def close(self) -> None:
        """Answers the requests that wait, and ends the thread."""
        with self._changed:
            self._is_closed, thread = True, self._thread
            self._changed.notify()
        if thread is not None:
            thread.join()

    def _forget(self, answer: Future[Any]) -> None:
        with self._changed:
            self._unanswered -= 1
            self._inbox.pop(answer, None)

    def _serve(self, modes: Modes) -> None:
        with modes.on_this_thread():
            while self._has_work(ends_if_not=True, seconds=0):
                try:
                    self._run_job()
                except BaseException as error:
                    # With none taken, the job could not start, and would not for those that wait.
                    for request in list(self._taken.values()) or self._take(len(self._inbox)):
                        _answer(request.answer.set_exception, error)
                    self._taken.clear()

    def _run_job(self) -> None:
        # Only requests that are taken together are sorted, so none is overtaken by later ones.
        is_sorted = self._options.sort and self._measure.has_lengths
        job = Job(self._sizer, self._options, window=SORTING_WINDOW if is_sorted else None)
        pushed = skips = 0
        calls = Calls(job, self._make_runner(), self._options, list, self._finish)
        try:
            while self._taken or (skips < _SKIPS_BEFORE_RENEWAL and self._has_work()):
                for request in self._take(job.wants(0)):
                    job.push([request.item], [self._measure.units(request.length)], [request.key])
                    self._taken[pushed], pushed = request, pushed + 1
                if gone := {index for index, it in self._taken.items() if it.answer.cancelled()}:
                    for index in job.withdraw(gone):
                        del self._taken[index]
                calls.take_turn()
                indices, _, skipped = job.pop()
                for index, error in skipped:
                    _answer(self._taken[index].answer.set_exception, error)
                skips += len(skipped)
                for index in indices:
                    del self._taken[index]
        finally:
            job.abandon()
            calls.close()

    def _finish(self, turn: Turn, output: Any) -> list[Any]:
        """Answers at once, so that no request waits for the verdict on an earlier one."""
        requests = [self._taken[index] for index in turn.indices]
        padded = requests + requests[-1:] * (turn.padded_size - len(requests))
        lengths = [request.length for request in padded] if self._measure.has_lengths else []
        results = self._splitter.split(output, len(padded), lengths)
        for request, result in zip(requests, results, strict=False):
            _answer(request.answer.set_result, result)
        return [None] * len(requests)

    def _take(self, most: int) -> list[_Request]:
        with self._changed:
            return [self._inbox.popitem(last=False)[1] for _ in range(min(most, len(self._inbox)))]

    def _has_work(self, *, seconds: float = _IDLE_SECONDS, ends_if_not: bool = False) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._inbox or self._is_closed, seconds)
            if ends_if_not and not self._inbox:
                self._thread = None
            return bool(self._inbox)


def _answer(settle: Callable[[Any], None], value: Any) -> None:
    """The request may have been cancelled at any moment. A future cannot hold a `StopIteration`."""
    if isinstance(value, StopIteration) and settle.__name__ == "set_exception":
        cause, value = value, RuntimeError("the step raised StopIteration")
        value.__cause__ = cause
    with contextlib.suppress(InvalidStateError):
        settle(value)
