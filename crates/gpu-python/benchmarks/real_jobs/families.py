"""Seeded families of jobs. Each changes a steady job in one way that real jobs differ from it."""

import math
import random
from collections.abc import Callable, Iterable
from dataclasses import replace

from real_jobs.job import MIB, Job

Family = Callable[[Job, random.Random], Job]


def _log_uniform(rng: random.Random, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def _scaled(job: Job, factors: Iterable[float]) -> Job:
    weights = (weight * factor for weight, factor in zip(job.weights, factors, strict=True))
    return replace(job, weights=[max(1024, int(weight)) for weight in weights])


def _text_like(job: Job, rng: random.Random) -> Job:
    """Log-normal lengths, cut off at a model's greatest."""
    sigma, cut = rng.uniform(0.5, 1.0), rng.uniform(4, 12)
    return _scaled(job, (min(rng.lognormvariate(0, sigma), cut) * 2 / cut for _ in job.weights))


def _ramp(job: Job, rng: random.Random) -> list[float]:
    ratio, count = _log_uniform(rng, 4, 30), len(job.weights)
    return [1.5 * ratio ** (index / count - 1) for index in range(count)]


def steady(job: Job, rng: random.Random) -> Job:
    """Images of one size."""
    return job


def rare_giants(job: Job, rng: random.Random) -> Job:
    """A few scanned books among web pages."""
    weights = list(job.weights)
    for index in rng.sample(range(len(weights)), rng.randint(2, 8)):
        weights[index] = int(job.room * rng.uniform(0.1, 0.5))
    return replace(job, weights=weights)


def long_tail(job: Job, rng: random.Random) -> Job:
    """Molecules or graphs, packed with no padding."""
    sigma = rng.uniform(0.8, 1.5)
    job = _scaled(job, (rng.lognormvariate(-(sigma**2) / 2, sigma) for _ in job.weights))
    return replace(job, weights=[min(weight, job.room // 4) for weight in job.weights])


def padded(job: Job, rng: random.Random) -> Job:
    """Texts that are padded to the longest, with no lengths given."""
    return replace(_text_like(job, rng), padded=True)


def lengths(job: Job, rng: random.Random) -> Job:
    """The same, with lengths given."""
    return replace(padded(job, rng), has_lengths=True)


def steps(job: Job, rng: random.Random) -> Job:
    """An arena that grows by large blocks."""
    return replace(job, step=int(job.room / rng.uniform(3, 16)))


def heavy_start(job: Job, rng: random.Random) -> Job:
    """The first file of a corpus has the largest items."""
    end, ratio = len(job.weights) * rng.uniform(0.01, 0.1), _log_uniform(rng, 3, 12)
    return _scaled(job, (2 if index < end else 2 / ratio for index in range(len(job.weights))))


def warm_up(job: Job, rng: random.Random) -> Job:
    """The first call compiles or tunes, in memory that it gives back."""
    return replace(job, warm_up=int(job.room * rng.uniform(0.2, 0.6)))


def shrinking(job: Job, rng: random.Random) -> Job:
    """Items that the user sorted, longest first."""
    return _scaled(job, reversed(_ramp(job, rng)))


def rising(job: Job, rng: random.Random) -> Job:
    """Items that the user sorted, shortest first."""
    return _scaled(job, _ramp(job, rng))


def turns_heavier(job: Job, rng: random.Random) -> Job:
    """Two data sets, one after the other."""
    turn, ratio = len(job.weights) * rng.uniform(0.25, 0.75), rng.uniform(1.5, 4)
    return _scaled(job, (1 / ratio if index < turn else 1 for index in range(len(job.weights))))


def fixed_cost(job: Job, rng: random.Random) -> Job:
    """A workspace, or weights that are unpacked for each call."""
    share = rng.uniform(0.3, 0.75)
    return replace(_scaled(job, (1 - share for _ in job.weights)), fixed=int(job.room * share))


def iterator(job: Job, rng: random.Random) -> Job:
    """Decoded images from a generator, which are a good part of a call's memory themselves."""
    share = rng.uniform(0.2, 0.6)
    payload = int(job.weights[0] * share)
    return replace(_scaled(job, (1 - share for _ in job.weights)), payload=payload)


def neighbour(job: Job, rng: random.Random) -> Job:
    """Another program takes part of the memory, once or twice, between two of the job's calls."""
    count = len(job.weights)
    marks = sorted(rng.sample(range(count // 10, count), rng.choice((2, 4))))
    visits = list(zip(marks[::2], marks[1::2], strict=True))
    return replace(job, neighbour=int(job.room * rng.uniform(0.3, 0.65)), visits=visits)


FAMILIES: dict[str, Family] = {
    family.__name__: family
    for family in (
        *(steady, rare_giants, long_tail, padded, lengths, steps, heavy_start, warm_up),
        *(shrinking, rising, turns_heavier, fixed_cost, iterator, neighbour),
    )
}


def draw(family: str, seed: int, share: float) -> Job:
    """A job of some tens of calls, if its batches take `share` of the room."""
    rng = random.Random(f"{family} {seed}")
    room, size = rng.randint(100, 300) * MIB, _log_uniform(rng, 20, 400) / math.sqrt(share)
    count = int(size * share * _log_uniform(rng, 15, 60))
    job = Job(
        room=room,
        weights=[int(room / size)] * count,
        pieces=rng.randint(1, 6),
        call_seconds=_log_uniform(rng, 0.005, 0.04),
        byte_seconds=_log_uniform(rng, 0.04, 0.1) / room,
    )
    return FAMILIES[family](job, rng)
