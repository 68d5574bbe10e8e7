"""Times gpu_headroom, accelerate and toma on MiniLM, with 256 MiB of RLIMIT_DATA to spare.

Each run is a fresh process, and the contenders take turns. The peers do not sort, so each also
runs on texts that were sorted for it.
"""

import argparse
import functools
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from statistics import median
from typing import NamedTuple

import accelerate
import toma
import torch
from minilm import Embedder, limited, make_texts
from torch import Tensor

import gpu_headroom

Embed = Callable[[list[str]], Tensor]
Contender = Callable[[Embed, list[str]], list[Tensor]]


def ours(embed: Embed, texts: list[str]) -> list[Tensor]:
    return gpu_headroom.map_batches(embed, texts, lengths=len, progress=False)


def with_accelerate(embed: Embed, texts: list[str]) -> list[Tensor]:
    """From its default size. A retry goes on where the failure was."""
    vectors: list[Tensor] = []

    def finish(size: int) -> None:
        for start in range(len(vectors), len(texts), size):
            vectors.extend(embed(texts[start : start + size]))

    accelerate.find_executable_batch_size(finish)()
    return vectors


def with_toma(embed: Embed, texts: list[str]) -> list[Tensor]:
    """It has no default size, so it gets accelerate's."""
    vectors: list[Tensor] = []
    toma.explicit.range(lambda lo, hi: vectors.extend(embed(texts[lo:hi])), 0, len(texts), 128)
    return vectors


def longest_first(contender: Contender, embed: Embed, texts: list[str]) -> list[Tensor]:
    order = sorted(range(len(texts)), key=lambda index: -len(texts[index]))
    by_index = dict(zip(order, contender(embed, [texts[index] for index in order]), strict=True))
    return [by_index[index] for index in range(len(texts))]


CONTENDERS: dict[str, Contender] = {
    "gpu_headroom": ours,
    "accelerate": with_accelerate,
    "toma": with_toma,
    "accelerate, sorted": functools.partial(longest_first, with_accelerate),
    "toma, sorted": functools.partial(longest_first, with_toma),
}


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    calls: int
    failures: int
    vectors: list[list[float]]


def run(name: str, seed: int) -> Run:
    embedder, texts = Embedder(), make_texts(seed=seed)
    calls = successes = 0

    def embed(batch: list[str]) -> Tensor:
        nonlocal calls, successes
        calls += 1
        vectors = embedder(batch)
        successes += 1
        return vectors

    with limited():
        start, cpu_start = time.perf_counter(), sum(os.times()[:4])
        vectors = CONTENDERS[name](embed, texts)
        seconds, cpu_seconds = time.perf_counter() - start, sum(os.times()[:4]) - cpu_start
    return Run(seconds, cpu_seconds, calls, calls - successes, torch.stack(vectors).tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="each has other texts")
    rounds = parser.parse_args().rounds
    runs: dict[str, list[Run]] = {name: [] for name in CONTENDERS}
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh:
        for seed in range(rounds):
            for name, results in runs.items():
                results.append(fresh.submit(run, name, seed).result())
                first, latest = runs["gpu_headroom"][-1], results[-1]
                torch.testing.assert_close(*map(torch.tensor, (latest.vectors, first.vectors)))

    print(f"{'medians':20}{'seconds':>9}{'CPU s':>9}{'calls':>9}{'failures':>9}")
    for name, results in runs.items():
        seconds, cpu, calls, failures = map(median, zip(*(r[:4] for r in results), strict=True))
        print(f"{name:20}{seconds:9.2f}{cpu:9.2f}{calls:9.0f}{failures:9.0f}")


if __name__ == "__main__":
    main()
