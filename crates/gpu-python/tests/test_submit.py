import asyncio
import threading

import pytest
import torch
from failures import OUT_OF_MEMORY

from gpu_headroom import Batcher


class Gated:
    """A step whose first call lasts until the gate opens."""

    def __init__(self, room=100, oversized=None):
        self.room, self.oversized, self.batches = room, oversized, []
        self.has_begun, self.gate = threading.Event(), threading.Event()

    def __call__(self, batch):
        self.batches.append(batch)
        self.has_begun.set()
        assert self.gate.wait(60)
        if len(batch) > self.room or self.oversized in batch:
            raise RuntimeError(OUT_OF_MEMORY)
        return [1 / item for item in batch]

    async def hold(self, batcher, items):
        """Submits the items behind one that is running, which shows that the loop is free."""
        first = asyncio.ensure_future(batcher.submit(-1))
        await asyncio.to_thread(self.has_begun.wait, 60)
        tasks = [asyncio.ensure_future(batcher.submit(item)) for item in items]
        await asyncio.sleep(0)
        return first, tasks


def test_a_lone_request_runs_alone_under_the_callers_modes():
    async def main():
        with Batcher(lambda b: [(len(b), torch.is_grad_enabled())] * len(b), min_size=4) as batcher:
            return [await batcher.submit(n) for n in range(3)]

    with torch.no_grad():
        assert asyncio.run(main()) == [(1, False)] * 3


def test_requests_that_wait_run_together_and_a_bad_one_fails_alone():
    async def main():
        with Batcher(step) as batcher:
            _, tasks = await step.hold(batcher, range(1000))
            step.gate.set()
            return await asyncio.gather(*tasks, return_exceptions=True)

    step = Gated(oversized=500)
    answers = asyncio.run(main())
    assert isinstance(answers.pop(500), RuntimeError)
    assert isinstance(answers.pop(0), ZeroDivisionError)
    assert answers == [1 / n for n in range(1, 1000) if n != 500]
    assert len(step.batches) < 50


def test_requests_that_wait_together_run_longest_first():
    async def main():
        with Batcher(step, lengths=abs) as batcher:
            _, tasks = await step.hold(batcher, lengths)
            step.gate.set()
            return await asyncio.gather(*tasks)

    step, lengths = Gated(room=200), [1 + n * 7 % 50 for n in range(200)]
    assert asyncio.run(main()) == [1 / n for n in lengths]
    assert [item for batch in step.batches[1:] for item in batch] == sorted(lengths, reverse=True)


def test_cancelled_requests_are_dropped_and_the_queue_is_bounded():
    async def main():
        with Batcher(step, queue_limit=11) as batcher:
            _, tasks = await step.hold(batcher, range(1, 11))
            with pytest.raises(asyncio.QueueFull):
                await batcher.submit(99)
            for task in tasks[:5]:
                task.cancel()
            await asyncio.wait(tasks[:5])
            step.gate.set()
            return await asyncio.gather(*tasks[5:], batcher.submit(20))

    step = Gated()
    assert asyncio.run(main()) == [1 / n for n in (6, 7, 8, 9, 10, 20)]
    assert sorted(item for batch in step.batches for item in batch) == [-1, 6, 7, 8, 9, 10, 20]


def test_it_serves_on_after_a_failure_that_ends_a_job():
    def step(batch):
        if batch == ["lost"]:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return [] if batch == ["short"] else batch

    async def ask(item):
        return (await asyncio.gather(batcher.submit(item), return_exceptions=True))[0]

    with Batcher(step) as batcher:
        answers = [asyncio.run(ask(item)) for item in ("lost", "a", "short", "b")]
    assert [type(answer) for answer in answers] == [RuntimeError, str, ValueError, str]


def test_a_setup_that_fails_is_every_requests_answer():
    async def main():
        with Batcher(list, setup=lambda: 1 / 0) as batcher:
            return await asyncio.gather(*map(batcher.submit, range(5)), return_exceptions=True)

    assert all(isinstance(answer, ZeroDivisionError) for answer in asyncio.run(main()))
