"""One run of one job, in a process of its own.

The process reports as it goes, so that a kill loses nothing. Its events are `size` before a call,
`fitted` and `cost` after it, and at the end either `seconds` and `results`, or `error`.
"""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from real_jobs.contenders import Contender, Work
from real_jobs.limits import Limit

Send = Callable[[dict[str, Any]], None]
_TIME_LIMIT = 300


@dataclass
class Trial:
    # "ok", "wrong", "killed", "too slow", or an error's text.
    outcome: str = "ok"
    # A failed call's is negative.
    sizes: list[int] = field(default_factory=list)
    # The seconds that its calls were meant to take, which a busy machine does not change.
    cost: float = 0.0
    seconds: float | None = None
    results: Any = None

    def check(self, expected: Any) -> "Trial":
        if self.outcome == "ok" and not (
            np.shape(self.results) == np.shape(expected)
            and np.allclose(self.results, expected, rtol=0, atol=1e-3)
        ):
            self.outcome = "wrong"
        return self


def measure(contender: Contender, work: Work, limit: Limit, room: int, send: Send) -> None:
    def call(batch: list[Any]) -> Iterable[Any]:
        send({"size": len(batch)})
        fitted = False
        try:
            results = work.fn(batch)
            fitted = True
            return results
        finally:
            send({"fitted": fitted, "cost": work.cost()})

    limit.impose(room)
    start = time.perf_counter()
    results = contender(replace(work, fn=call))
    send({"seconds": time.perf_counter() - start, "results": np.array(results)})


def in_new_process(body: Callable[[Send], None], limit: Limit) -> Trial:
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)

    def main() -> None:
        signal.alarm(_TIME_LIMIT)
        try:
            body(writer.send)
        except Exception as error:
            writer.send({"error": f"{type(error).__name__}: {error}"})
        os._exit(0)

    trial, process = Trial(), context.Process(target=main)
    with limit.prepared(), reader, writer:
        process.start()
        while process.is_alive() or reader.poll():
            if reader.poll(0.1):
                _record(trial, reader.recv())
    if process.exitcode:
        trial.outcome = "too slow" if process.exitcode == -signal.SIGALRM else "killed"
    return trial


def _record(trial: Trial, event: dict[str, Any]) -> None:
    match event:
        case {"size": size}:
            trial.sizes.append(-size)
        case {"fitted": fitted, "cost": cost}:
            trial.sizes[-1] *= -1 if fitted else 1
            trial.cost += cost
        case {"seconds": seconds, "results": results}:
            trial.seconds, trial.results = seconds, results
        case {"error": error}:
            trial.outcome = error
