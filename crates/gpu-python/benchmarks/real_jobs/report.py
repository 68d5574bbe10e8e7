"""What is said of each run, and of all of them."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any, NamedTuple

from real_jobs.trial import Trial

HEADER = (
    f"{'family':14}{'limit':7}{'seed':>5} {'loop':11}{'best':>5}{'calls':>6}{'bound':>6}"
    f"{'failed':>7}{'shapes':>7}{'cost':>6}{'time':>6}{'seconds':>8}  outcome"
)


class Case(NamedTuple):
    family: str
    limit: str
    seed: int


@dataclass
class Row:
    family: str
    limit: str
    seed: int
    loop: str
    outcome: str
    best_size: int
    bound: int
    # A failed call's is negative.
    sizes: list[int]
    seconds: float | None
    # Both are relative to the best fixed size. `cost` adds up what the calls were meant to take,
    # and `time` is by the clock.
    cost: float | None
    time: float | None

    @staticmethod
    def of(
        case: Case, trials: Mapping[str, Trial], size: int, calls: int, cost: float | None
    ) -> list["Row"]:
        """`size`, `calls` and `cost` are those of the best fixed size."""
        seconds = trials["fixed"].seconds if "fixed" in trials else None
        bound = 2 * calls + 12
        return [
            Row(
                *case,
                loop=name,
                outcome="over" if run.outcome == "ok" and len(run.sizes) > bound else run.outcome,
                best_size=size,
                bound=bound,
                sizes=run.sizes,
                seconds=run.seconds,
                cost=run.cost / cost if run.seconds and cost else None,
                time=run.seconds / seconds if run.seconds and seconds else None,
            )
            for name, run in trials.items()
        ]

    @property
    def failed(self) -> int:
        return sum(size < 0 for size in self.sizes)

    def line(self) -> str:
        return (
            f"{self.family:14}{self.limit:7}{self.seed:5} {self.loop:11}{self.best_size:5}"
            f"{len(self.sizes):6}{self.bound:6}{self.failed:7}{len(set(map(abs, self.sizes))):7}"
            f"{_figure(self.cost):>6}{_figure(self.time):>6}{_figure(self.seconds):>8}"
            f"  {self.outcome[:100]}"
        )

    def sizes_line(self) -> str:
        """`8x3` is three calls of eight items, and `64!` a call that failed."""
        runs = ((size, len(list(calls))) for size, calls in itertools.groupby(self.sizes))
        return " ".join(f"{abs(s)}{'!' * (s < 0)}{f'x{n}' * (n > 1)}" for s, n in runs)


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value]
    return geometric_mean(known) if known else None


def totals(rows: Sequence[Row]) -> Iterator[dict[str, Any]]:
    """For each loop, under each limit and under all. Means are geometric, over finished jobs."""
    for loop in dict.fromkeys(row.loop for row in rows):
        own = [row for row in rows if row.loop == loop]
        for limit in (*dict.fromkeys(row.limit for row in own), "all"):
            group = [row for row in own if limit in (row.limit, "all")]
            yield {
                "loop": loop,
                "limit": limit,
                "jobs": len(group),
                "lost": sum(row.outcome not in ("ok", "over") for row in group),
                "over": sum(row.outcome == "over" for row in group),
                "calls": sum(len(row.sizes) for row in group),
                "failed": sum(row.failed for row in group),
                "cost": _mean([row.cost for row in group]),
                "time": _mean([row.time for row in group]),
            }


def total_line(total: Mapping[str, Any]) -> str:
    return (
        "{loop:11}{limit:7}{jobs:4} jobs,{lost:3} killed, wrong or ended,{over:3} over the bound,"
        "{failed:5} of{calls:6} calls failed, ".format_map(total)
        + f"cost {_figure(total['cost'])}, time {_figure(total['time'])}"
    )
