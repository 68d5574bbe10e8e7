#!/usr/bin/env python3
"""Times `gpu-headroom explain --html` against Python's pickle.load on large snapshots.

Prints a Markdown table, and exits with 1 if explaining takes more time or memory than loading, or
if the page reaches 5 MB.
"""

import argparse
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from snapshots import GIB, Device, Frames, train

# Leaves at once, so that tearing the objects down is not counted.
LOAD = "import os, pickle, sys; s = pickle.load(open(sys.argv[1], 'rb')); os._exit(0)"
SHAPES: dict[str, Callable[[Frames], Frames]] = {
    "shared frames, as PyTorch writes": list,
    "frames copied for each event": lambda frames: [dict(frame) for frame in frames],
    "no stacks": lambda _: [],
}


def write(path: Path, shape: str, megabytes: int) -> None:
    def job(steps: int) -> object:
        return train(Device(80 * GIB, SHAPES[shape]), steps, depth=40)

    steps = megabytes * 10**6 * 100 // len(pickle.dumps(job(100)))
    with path.open("wb") as file:
        pickle.dump(job(steps), file)


def measure(*command: str | Path) -> tuple[float, float]:
    """CPU seconds, and the peak resident megabytes."""
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{command[0]} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="target/release/gpu-headroom")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[50, 500])
    args = parser.parse_args()

    print("| Snapshot | MB | `explain` | `pickle.load` | Page |\n|---|--:|--:|--:|--:|")
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        path, page = Path(folder, "large.pickle"), Path(folder, "large.html")
        for shape in SHAPES:
            for megabytes in args.megabytes:
                # A child's peak memory starts from its parent's, so this process stays small.
                with ProcessPoolExecutor(1) as writer:
                    writer.submit(write, path, shape, megabytes).result()
                ours = measure(args.program, "explain", path, "--html", page)
                python = measure(sys.executable, "-c", LOAD, path)
                costs = " | ".join(f"{s:.1f} s, {mb:,.0f} MB" for s, mb in (ours, python))
                size, page_size = path.stat().st_size / 1e6, page.stat().st_size / 1e6
                print(f"| {shape} | {size:.0f} | {costs} | {page_size:.2f} MB |", flush=True)
                missed |= ours[0] >= python[0] or ours[1] > python[1] or page_size >= 5
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
