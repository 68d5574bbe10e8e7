#!/usr/bin/env python3
"""Compares the pool with PyTorch's caching allocator over a folder of traces.

Prints each figure with its target as Markdown, can draw a plot, and exits with 1
if a target is missed. It needs matplotlib, and a release build of gpu-headroom and xtask.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

Report = dict[str, Any]

RELEASE = Path(__file__).resolve().parent.parent / "target" / "release"
TIMED_RUNS = 5
MIB = 1 << 20


@dataclass(frozen=True)
class Row:
    """Every report on one trace."""

    name: str
    ours: Report
    segments: Report
    default: Report
    expandable: Report

    def torch_best(self, key: str) -> float:
        return float(min(self.default[key], self.expandable[key]))

    def tight(self) -> Report:
        """Our run at expandable segments' smallest capacity, or at our own if that is larger."""
        at_theirs: Report = self.ours["at_capacity"]
        return self.ours["at_min_capacity"] if at_theirs["oom"] else at_theirs

    def speedup(self) -> float:
        return self.torch_best("warm_ns_per_pair") / float(self.ours["warm_ns_per_pair"])


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    target: float
    at_least: bool = False
    strict: bool = False

    def passes(self) -> bool:
        if self.value == self.target:
            return not self.strict
        return (self.value > self.target) == self.at_least

    def cells(self) -> list[str]:
        relation = "at least" if self.at_least else "below" if self.strict else "at most"
        verdict = "pass" if self.passes() else "MISS"
        return [self.name, f"{self.value:.6g}", f"{relation} {self.target:.6g}", verdict]


def run(*command: object) -> Report:
    output = subprocess.run([str(word) for word in command], check=True, stdout=subprocess.PIPE)
    report: Report = json.loads(output.stdout)
    return report


def alternate(*commands: list[object]) -> list[tuple[Report, ...]]:
    """Each command's reports. They take turns, so that a slow spell of the machine hits all."""
    rounds = [[run(*command) for command in commands] for _ in range(TIMED_RUNS)]
    return list(zip(*rounds, strict=True))


def measure(trace: Path, peer: Path, program: Path) -> Row:
    print(trace.name, file=sys.stderr)
    search = ["--min-capacity", "--probes", "0"]
    expandable = run(peer, trace, "--expandable", *search)
    replay: list[object] = [program, "replay", trace, "--json"]
    row = Row(
        name=trace.name.split(".")[0],
        ours=run(*replay, *search, "--capacity", expandable["min_capacity"]),
        segments=run(*replay, *search, "--segments"),
        default=run(peer, trace, *search),
        expandable=expandable,
    )
    timed = alternate(replay, [peer, trace], [peer, trace, "--expandable"])
    for report, runs in zip([row.ours, row.default, row.expandable], timed, strict=True):
        report["warm_ns_per_pair"] = median(each["warm_ns_per_pair"] for each in runs)
    return row


def micro_times(peer: Path, xtask: Path) -> dict[str, tuple[float, float]]:
    """Our median time and that of PyTorch's faster mode, for each row of bench-pool."""
    by_command = alternate(
        [xtask, "bench-pool", "--json"], [peer, "--micro"], [peer, "--micro", "--expandable"]
    )
    times = {}
    for key in (key for key in by_command[1][0] if key.endswith("_ns")):
        ours, *torch = (median(report[key] for report in runs) for runs in by_command)
        times[key] = (ours, min(torch))
    return times


def over_live(report: Report, key: str = "min_capacity") -> float:
    return float(report[key] / report["peak_live"])


def trace_figures(rows: Sequence[Row]) -> list[Figure]:
    def mean(value: Callable[[Row], float]) -> float:
        return geometric_mean(map(value, rows))

    def ours(outcome: str, call: str) -> int:
        return sum(row.ours[outcome]["calls"][call] for row in rows)

    def theirs(outcome: str, call: str) -> int:
        return sum(row.expandable[outcome]["calls"][call] for row in rows)

    def when_tight(call: str) -> int:
        return sum(row.tight()["calls"][call] for row in rows)

    excess = max(row.ours["min_capacity"] / row.torch_best("min_capacity") for row in rows)
    tight = "at expandable segments' smallest capacity"
    figures = [
        Figure("smallest capacity / live", mean(lambda row: over_live(row.ours)), 1.0105),
        Figure("smallest capacity / PyTorch's better mode, worst trace", excess, 1.002),
        Figure(
            "smallest capacity / live, with --segments",
            mean(lambda row: over_live(row.segments)),
            1.03,
        ),
        Figure(
            "peak reserved / live, unlimited",
            mean(lambda row: over_live(row.ours, "peak_reserved")),
            mean(lambda row: over_live(row.expandable, "peak_reserved")),
            strict=True,
        ),
        Figure("times faster on the traces", mean(Row.speedup), 12, at_least=True),
        Figure("map calls, unlimited", ours("unlimited", "map"), theirs("unlimited", "map")),
        Figure("map calls on a warm repeat", ours("warm_repeat", "map"), 0),
        Figure(
            f"blocking waits {tight}",
            when_tight("sync"),
            theirs("at_min_capacity", "sync") / 2,
        ),
        Figure(f"map calls {tight}", when_tight("map"), theirs("at_min_capacity", "map") * 2),
    ]
    for row in (row for row in rows if row.ours["streams"] >= 3):
        mine, torch = (r["unlimited"]["calls"]["event_query"] for r in (row.ours, row.expandable))
        figures.append(Figure(f"event queries on {row.name}", mine, torch / 10))
    return figures


def micro_figures(times: dict[str, tuple[float, float]]) -> list[Figure]:
    # PyTorch's threads wait for each other, so those rows would flatter the mean.
    speedups = [torch / ours for key, (ours, torch) in times.items() if "threads" not in key]
    return [
        Figure("times faster over bench-pool", geometric_mean(speedups), 12, at_least=True),
        Figure("times faster on bench-pool's worst row", min(speedups), 5, at_least=True),
    ]


def print_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for cells in [headings, ["---"] * len(headings), *rows]:
        print("|", " | ".join(cells), "|")
    print()


def print_traces(rows: Sequence[Row]) -> None:
    def page(outcome: Report) -> str:
        return f"{outcome['page_size'] // MIB} MiB pages"

    def cells(row: Row) -> list[str]:
        ours, theirs = row.ours, row.expandable
        tight, their_tight = row.tight()["calls"], theirs["at_min_capacity"]["calls"]
        return [
            row.name,
            f"{over_live(ours):.4f} ({page(ours['at_min_capacity'])}) / {over_live(theirs):.4f}",
            f"{over_live(row.segments):.4f} / {over_live(row.default):.4f}",
            f"{over_live(ours, 'peak_reserved'):.3f} ({page(ours['unlimited'])})"
            f" / {over_live(theirs, 'peak_reserved'):.3f}",
            f"{ours['warm_ns_per_pair']:.0f} / {row.torch_best('warm_ns_per_pair'):.0f}",
            f"{ours['unlimited']['calls']['map']} / {theirs['unlimited']['calls']['map']}",
            f"{tight['map']} ({page(row.tight())}) / {their_tight['map']}",
            f"{tight['sync']} / {their_tight['sync']}",
        ]

    headings = ["trace (ours / PyTorch)", "smallest capacity", "with segments", "peak reserved"]
    headings += ["ns a pair", "maps", "maps when tight", "waits when tight"]
    print_table(headings, [cells(row) for row in rows])
    for row in (row for row in rows if row.ours["at_capacity"]["oom"]):
        print(f"{row.name} fails at PyTorch's smallest capacity: its tight run is at ours.\n")


def plot(rows: Sequence[Row], path: Path) -> None:
    from matplotlib.figure import Figure as Canvas

    modes = [
        ("PyTorch", "#b0b4ba", [row.default for row in rows]),
        ("PyTorch, expandable segments", "#e8912d", [row.expandable for row in rows]),
        ("gpu-headroom", "#2f6fde", [row.ours for row in rows]),
    ]
    canvas = Canvas(figsize=(11, 1.5 + 0.42 * len(rows)), layout="constrained")
    memory, time = canvas.subplots(1, 2, sharey=True)
    for index, (label, colour, reports) in enumerate(modes):
        positions = [position + 0.28 * (index - 1) for position in range(len(rows))]
        waste = [100 * (over_live(report) - 1) for report in reports]
        times = [report["warm_ns_per_pair"] for report in reports]
        bars = memory.barh(positions, waste, 0.26, color=colour, label=label)
        memory.bar_label(bars, fmt="%.1f", padding=2, fontsize=7)
        bars = time.barh(positions, times, 0.26, color=colour)
        time.bar_label(bars, fmt="%.0f", padding=2, fontsize=7)
    memory.set_yticks(range(len(rows)), [row.name for row in rows])
    memory.invert_yaxis()
    memory.set_xlabel("capacity needed beyond the live bytes (%)")
    time.set_xlabel("time for an allocation and its free (ns)")
    for axes in (memory, time):
        axes.spines[["top", "right"]].set_visible(False)
    canvas.legend(loc="outside upper center", ncols=len(modes), frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    canvas.savefig(path, dpi=120)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help="a folder of .csv or .csv.gz traces")
    parser.add_argument("peer", type=Path, help="the script that runs PyTorch's allocator")
    parser.add_argument("--programs", type=Path, default=RELEASE, help="where our programs are")
    parser.add_argument("--plot", type=Path, help="draw the plot to this .png or .svg file")
    parser.add_argument("--no-micro", action="store_true", help="leave out bench-pool's rows")
    args = parser.parse_args()

    traces = sorted([*args.traces.glob("*.csv"), *args.traces.glob("*.csv.gz")])
    if not traces:
        parser.error(f"there are no traces in {args.traces}")
    peer = args.peer.resolve()
    rows = [measure(trace, peer, args.programs / "gpu-headroom") for trace in traces]
    print_traces(rows)
    figures = trace_figures(rows)
    if not args.no_micro:
        times = micro_times(peer, args.programs / "xtask")
        cells = [[key, f"{ours:.1f}", f"{torch:.1f}"] for key, (ours, torch) in times.items()]
        print_table(["bench-pool", "ours", "PyTorch"], cells)
        figures += micro_figures(times)
    print_table(["figure", "measured", "target", "result"], [figure.cells() for figure in figures])
    if args.plot:
        plot(rows, args.plot)
    return 0 if all(figure.passes() for figure in figures) else 1


if __name__ == "__main__":
    sys.exit(main())
