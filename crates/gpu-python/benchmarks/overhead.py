"""Times what `map_batches` adds to a silent batch: from one call's end to the next one's start.

Readings of memory are taken for few calls this short, so they show in the mean and not the median.
"""

import itertools
import statistics
import time
from collections.abc import Iterable
from typing import Any

import numpy as np

from gpu_headroom import map_batches

CALLS = 50_000


def gaps(items: Iterable[Any], size: int) -> list[float]:
    """In microseconds."""
    times = []

    def step(batch: Any) -> list[None]:
        times.append(time.perf_counter_ns())
        return [None] * len(batch)

    map_batches(step, items, min_size=size, max_size=size, progress=False)
    return [(later - earlier) / 1000 for earlier, later in itertools.pairwise(times)]


def main() -> None:
    print(f"{'microseconds':24}{'median':>8}{'mean':>8}")
    for size in (1, 32):
        count = CALLS * size
        sources: dict[str, Iterable[Any]] = {
            "list": [0] * count,
            "iterator": iter(range(count)),
            "array": np.zeros((count, 2)),
        }
        for name, items in sources.items():
            found = gaps(items, size)
            label = f"{name}, batches of {size}"
            print(f"{label:24}{statistics.median(found):8.1f}{statistics.fmean(found):8.1f}")


if __name__ == "__main__":
    main()
