"""Runs a drawn job: its calls really take their memory, and sleep for their time."""

import dataclasses
import json
import subprocess
import time
from collections.abc import Iterable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from real_jobs import contenders
from real_jobs.contenders import Contender, Work
from real_jobs.families import draw
from real_jobs.job import Job
from real_jobs.limits import LIMITS, Limit, Pool
from real_jobs.report import Case, Row
from real_jobs.trial import Send, in_new_process, measure

_ROOT = Path(__file__).parents[4]


class _Step:
    def __init__(self, job: Job, limit: Limit) -> None:
        self._job, self._limit = job, limit
        self._done = 0
        self.cost = 0.0

    def __call__(self, items: list[Any]) -> list[int]:
        job = self._job
        batch = [index for index, _ in items] if job.payload else items
        self._work_on(batch)
        before, after = map(job.neighbour_takes, (self._done, self._done + len(batch)))
        if after != before:
            self._limit.set_neighbour(after)
        self._done += len(batch)
        return list(batch)

    def _work_on(self, batch: Sequence[int]) -> None:
        job, start = self._job, time.perf_counter()
        piece, seconds = job.need(batch, self._done == 0) // job.pieces, job.cost(batch)
        held: list[object] = []
        try:
            for _ in range(job.pieces):
                self.cost = seconds * (len(held) + 1) / job.pieces
                held.append(self._limit.allocate(piece, piece * len(held)))
        finally:
            # Touching the pages counts towards the call's time.
            time.sleep(max(0.0, start + self.cost - time.perf_counter()))


def _in_python(job: Job, limit: Limit, contender: Contender, send: Send) -> None:
    step, count = _Step(job, limit), len(job.weights)
    items: Iterable[Any] = list(range(count))
    if job.payload:
        items = ((index, b"1" * job.payload) for index in range(count))
    lengths = (lambda index: job.weights[index] >> 10) if job.has_lengths else None
    measure(contender, Work(step, items, count, lengths, lambda: step.cost), limit, job.room, send)


@cache
def rust_program() -> str:
    """Builds it, and gives its path."""
    command = ["cargo", "build", "--quiet", "--package=xtask", "--example=real_job"]
    command.append("--message-format=json-render-diagnostics")
    messages = subprocess.check_output(command, cwd=_ROOT).splitlines()
    return str(next(filter(None, (json.loads(line).get("executable") for line in messages))))


def _in_rust(job: Job, arguments: list[str], send: Send) -> None:
    text = json.dumps(dataclasses.asdict(job))
    done = subprocess.run([rust_program(), *arguments], input=text, capture_output=True, text=True)
    for line in done.stdout.splitlines():
        send(json.loads(line))
    if done.returncode:
        raise ChildProcessError(f"status {done.returncode}: {done.stderr.strip()}")


def run(case: Case, names: Sequence[str]) -> list[Row]:
    limit = LIMITS[case.limit]()
    job = draw(case.family, case.seed, limit.share)
    # Loops that do not sort get their items sorted for them, or padding alone would decide.
    theirs = job
    if job.has_lengths:
        theirs = dataclasses.replace(job, weights=sorted(job.weights, reverse=True))
    size = theirs.best_size(limit.share, limit.is_host_memory)
    best = list(theirs.batches(size))
    if isinstance(limit, Pool):
        bodies = {
            "ours": partial(_in_rust, job, []),
            "fixed": partial(_in_rust, theirs, [str(size)]),
        }
    else:
        loops = contenders.PEERS | {"fixed": partial(contenders.fixed, size)}
        bodies = {name: partial(_in_python, theirs, limit, loop) for name, loop in loops.items()}
        bodies["ours"] = partial(_in_python, job, limit, contenders.ours)
    expected = range(len(job.weights))
    trials = {n: in_new_process(bodies[n], limit).check(expected) for n in names if n in bodies}
    return Row.of(case, trials, size, len(best), sum(map(theirs.cost, best)))
