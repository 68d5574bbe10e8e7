"""Times a warm allocation and free through torch's allocator interface, with and without the pool.

Each allocator has a process of its own, and the two take turns. Build the package in release.
"""

import argparse
import ctypes
import multiprocessing
import os
import statistics
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import stand_in
import torch

from gpu_headroom.torch import _shim, use_pool

# Threads, and the live blocks of each.
PATTERNS = {
    "one block of 4 KiB": (1, 1),
    "1,000 live blocks, 512 B to 8 MiB": (1, 1000),
    "4 KiB on two threads, a stream each": (2, 1),
}
ROUNDS = 5


def start(with_pool: bool) -> None:
    if with_pool:
        use_pool()
    torch.cuda.init()  # type: ignore[no-untyped-call]


def measure(library: str, threads: int, live: int) -> tuple[float, float]:
    wall, tail = ctypes.c_double(), ctypes.c_double()
    results = ctypes.byref(wall), ctypes.byref(tail)
    ctypes.CDLL(library).measure(threads, ctypes.c_size_t(live), *results)
    return wall.value, tail.value


def compare(library: str) -> None:
    fresh = multiprocessing.get_context("spawn")
    print("| Nanoseconds a pair | PyTorch | p99.9 | Pool | p99.9 |\n|---|--:|--:|--:|--:|")
    with (
        ProcessPoolExecutor(1, fresh, start, (False,)) as native,
        ProcessPoolExecutor(1, fresh, start, (True,)) as pooled,
    ):
        for name, pattern in PATTERNS.items():
            rounds = [
                native.submit(measure, library, *pattern).result()
                + pooled.submit(measure, library, *pattern).result()
                for _ in range(ROUNDS)
            ]
            medians = (f"{statistics.median(column):.0f}" for column in zip(*rounds, strict=True))
            print("|", " | ".join([name, *medians]), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stand-in", type=Path, help="libstand_in_cuda.so, where there is no GPU")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/speed.so"
        command = _shim.command_for(Path(__file__).with_suffix(".cpp"))
        subprocess.run([*command, "-o", library], check=True)
        if arguments.stand_in:
            os.environ.update(stand_in.environment(arguments.stand_in, Path(folder)))
        compare(library)


if __name__ == "__main__":
    main()
