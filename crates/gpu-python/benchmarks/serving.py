"""Serves MiniLM through `Batcher.submit` and through `batched`, with 256 MiB to spare.

Each client sends its next request when the last is answered. There is no HTTP, which would cost
both the same. `batched` runs at each of several sizes, and its row is the fastest that
answered every request. Each run is a process of its own.
"""

import argparse
import asyncio
import functools
import multiprocessing
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from batched.aio import AsyncBatchProcessor
from minilm import Embedder, make_texts
from real_jobs.limits import Rlimit

from gpu_headroom import Batcher

SIZES = (1, 2, 4, 8, 16, 32, 64)
# Its default is 5. The shorter wait favours it, but it polls at that rate while idle.
WAIT_MS = 1.0

Submit = Callable[[str], Awaitable[Any]]


class Run(NamedTuple):
    name: str
    per_second: float
    median_ms: float
    p99_ms: float
    failed: int


async def ask(submit: Submit, texts: list[str], clients: int) -> tuple[list[float], int]:
    """The seconds that each answered request took, and how many failed."""
    unsent, waits = iter(texts), []

    async def client() -> None:
        for text in unsent:
            start = time.perf_counter()
            try:
                await submit(text)
            except (MemoryError, RuntimeError):
                continue
            waits.append(time.perf_counter() - start)

    await asyncio.gather(*(client() for _ in range(clients)))
    return waits, len(texts) - len(waits)


def run(size: int | None, clients: int, requests: int) -> Run:
    """With no size, it runs ours."""
    embedder, texts = Embedder(), make_texts(requests, seed=1000)

    def embed(batch: list[str]) -> list[Any]:
        return list(embedder(batch).numpy())

    async def serve() -> Run:
        submit: Submit
        if size is None:
            name, submit = "Batcher", Batcher(embed, lengths=len).submit
        else:
            name = f"batched, size {size}"
            submit = AsyncBatchProcessor(embed, batch_size=size, timeout_ms=WAIT_MS)
        # The thread that calls the model starts now, and its stack is no part of a batch.
        await submit(texts[0])
        with Rlimit().imposed(256 << 20):
            start = time.perf_counter()
            waits, failed = await ask(submit, texts, clients)
            seconds = time.perf_counter() - start
        median, p99 = np.percentile(waits or [np.nan], (50, 99)) * 1000
        return Run(name, len(waits) / seconds, median, p99, failed)

    return asyncio.run(serve())


def in_new_process(size: int | None, clients: int, requests: int) -> Run:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(run, size, clients, requests).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 16, 256])
    parser.add_argument("--requests", type=int, default=512)
    parser.add_argument("--all", action="store_true", help="show every size of `batched`")
    args = parser.parse_args()
    print(f"{'clients':>7} {'':18}{'requests/s':>11}{'median ms':>11}{'p99 ms':>9}{'failed':>8}")
    for clients in args.clients:
        measure = functools.partial(in_new_process, clients=clients, requests=args.requests)
        theirs = [measure(size) for size in SIZES if size <= clients]
        theirs.sort(key=lambda run: (run.failed, -run.per_second))
        for row in [measure(None), *(theirs if args.all else theirs[:1])]:
            print("{:7} {:18}{:11.0f}{:11.1f}{:9.1f}{:8}".format(clients, *row), flush=True)


if __name__ == "__main__":
    main()
