"""Runs batched jobs under real limits, each in a process of its own.

A job passes if it gives the right results within twice the calls, plus 12, of the best fixed size.
That is the largest size that never fails; under a cgroup, in a fifth of the room. The exit status
is 1 if any of our jobs does not pass.
"""

import argparse
import dataclasses
import functools
import importlib
import itertools
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

from real_jobs import models, report, synthetic
from real_jobs.contenders import PEERS
from real_jobs.families import FAMILIES
from real_jobs.limits import LIMITS


def _seeds(text: str) -> range:
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m real_jobs", description=__doc__)
    add = parser.add_argument
    add("--models", action="store_true", help="run real models, by default under an rlimit")
    add("--seeds", type=_seeds, default="0", help="one, or a range such as 0-9")
    add("--family", nargs="+", choices=[*FAMILIES, *models.MODELS])
    add("--limit", nargs="+", choices=LIMITS)
    add("--beside", nargs="+", choices=["fixed", *PEERS], default=[], help="other loops to run")
    add("--parallel", type=int, default=1, help="jobs at a time")
    add("--sizes", action="store_true", help="print each job's sizes")
    add("--json", action="store_true", help="print one object, with `rows`, `totals` and `skipped`")
    args = parser.parse_args()
    families = models.MODELS if args.models else FAMILIES
    args.family = args.family or list(families)
    args.limit = args.limit or (["rlimit"] if args.models else list(LIMITS))
    if strangers := set(args.family) - set(families):
        parser.error(f"{', '.join(strangers)}: the models go with --models, and only they do")
    if args.models and set(args.limit) - {"rlimit", "cgroup"}:
        parser.error("models run under an rlimit or a cgroup")
    return args


def _unavailable(limits: list[str]) -> dict[str, str]:
    """The limits that cannot be had here, with the reasons."""
    reasons = {}
    for name in limits:
        try:
            with LIMITS[name]().prepared():
                if name == "pool":
                    synthetic.rust_program()
        except OSError as error:
            reasons[name] = str(error)
    return reasons


def main() -> int:
    args = _arguments()
    skipped = _unavailable(args.limit)
    for name, reason in skipped.items():
        print(f"skipped, since this limit cannot be made here: {name}: {reason}", file=sys.stderr)
    # Once, and not in each job's time or room.
    libraries = [models.LIBRARIES[name] for name in args.family if args.models]
    for module in (*libraries, *PEERS.keys() & args.beside):
        importlib.import_module(module)

    limits = [name for name in args.limit if name not in skipped]
    cases = itertools.starmap(report.Case, itertools.product(args.family, limits, args.seeds))
    run = functools.partial(
        models.run if args.models else synthetic.run, names=["ours", *args.beside]
    )
    table, rows = sys.stderr if args.json else sys.stdout, []
    print(report.HEADER, file=table, flush=True)
    with ProcessPoolExecutor(args.parallel, multiprocessing.get_context("fork")) as pool:
        for row in itertools.chain.from_iterable(pool.map(run, cases)):
            rows.append(row)
            print(row.line() + f"\n    {row.sizes_line()}" * args.sizes, file=table, flush=True)
    totals = list(report.totals(rows))
    print("", *map(report.total_line, totals), sep="\n", file=table)
    if args.json:
        listed = [dataclasses.asdict(row) for row in rows]
        print(json.dumps({"rows": listed, "totals": totals, "skipped": skipped}))
    return any(row.loop == "ours" and row.outcome != "ok" for row in rows)


if __name__ == "__main__":
    sys.exit(main())
