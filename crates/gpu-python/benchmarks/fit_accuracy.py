"""Scores `gpu-headroom fit` against runs that were measured on real GPUs.

Each line of CASES is an object: `name`, `family`, `command` (the words after `python`, from the
file's folder), `measure` (`live`, `reserved` or `process`) and the real `bytes`. It may also have
`peers` (published predictions) and `caps` (each a `limit_bytes`, and whether the rerun hit `oom`).
"""

import argparse
import json
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any


def ask(program: str, case: dict[str, Any], folder: Path) -> Any:
    command = [program, "fit", "--json", "--", sys.executable, *case["command"]]
    return json.loads(subprocess.check_output(command, cwd=folder, stderr=subprocess.DEVNULL))


def predicted(case: dict[str, Any], answer: dict[str, int]) -> int:
    if case["measure"] == "live":
        return answer["peak_live_bytes"]
    outside = answer["library_bytes"] + case.get("context_bytes", 0)
    return answer["peak_reserved_bytes"] + (outside if case["measure"] == "process" else 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path)
    parser.add_argument("--program", default="gpu-headroom")
    options = parser.parse_args()

    errors: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
    verdicts = []
    for case in map(json.loads, options.cases.read_text().splitlines()):
        answer = ask(options.program, case, options.cases.parent)
        group = "xMem's cases" if "xMem" in case.get("peers", {}) else case["family"]
        ours = predicted(case, answer)
        print(f"{case['name']:36}{ours / case['bytes'] - 1:+8.2%}", flush=True)
        for tool, figure in {"fit": ours, **case.get("peers", {})}.items():
            errors[group, tool].append(abs(figure / case["bytes"] - 1))
        for cap in case.get("caps", []):
            verdicts.append((answer["needed_bytes"] > cap["limit_bytes"]) == cap["oom"])

    print(f"\n{'':26}{'cases':>6}{'median':>8}{'90th':>8}{'worst':>8}")
    for (group, tool), found in errors.items():
        ninetieth = (
            statistics.quantiles(found, n=10, method="inclusive")[-1] if found[1:] else found[0]
        )
        figures = "".join(f"{x:8.1%}" for x in (statistics.median(found), ninetieth, max(found)))
        print(f"{group:16}{tool:10}{len(found):6}{figures}")
    print(f"\nright under a cap: {sum(verdicts)} of {len(verdicts)}")


if __name__ == "__main__":
    main()
