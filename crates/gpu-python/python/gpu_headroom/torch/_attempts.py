"""Running some work on every rank, and coming to one view of how it failed."""

import enum
import time
from collections.abc import Callable
from dataclasses import dataclass

from gpu_headroom._native import Verdict
from gpu_headroom._stderr import Watch
from gpu_headroom.torch._parallel import Parallel
from gpu_headroom.torch._ranks import Again, Interrupted, blame, headline
from gpu_headroom.torch._refusals import Inseparable
from gpu_headroom.torch._slices import Unproven


class Kind(enum.IntEnum):
    """Where ranks fail in different ways, the greatest counts."""

    AGAIN = enum.auto()
    UNPROVEN = enum.auto()
    MEMORY = enum.auto()
    INSEPARABLE = enum.auto()
    ERROR = enum.auto()


@dataclass
class Failure:
    """`error` is this rank's to raise. It has a `verdict` if this rank ran out of memory."""

    kind: Kind
    cause: str
    error: Exception
    verdict: Verdict | None
    seconds: float


def attempt(
    work: Callable[[], object], parallel: Parallel, watch: Watch, clean_up: Callable[[], None]
) -> Failure | None:
    """`clean_up` runs after a failure, before the memory that it held is given back."""
    start = time.perf_counter()
    watch.begin_call()
    if (error := parallel.ranks.run(work)) is None:
        return None
    seconds, kind, verdict = time.perf_counter() - start, _kind(error), None
    if kind is Kind.ERROR and (judged := watch.judge(error)).smaller_batch_can_help:
        kind, verdict = Kind.MEMORY, judged
    clean_up()
    if verdict is not None:
        watch.release(error)
    elif kind is not Kind.ERROR:
        error.__traceback__ = None
    cause = str(error) if kind is Kind.INSEPARABLE else headline(error)
    reports = parallel.ranks.gather(None if kind is None else (kind, cause))
    if kind is None:
        error = blame([report and report[1] for report in reports])
    worst, cause = max(filter(None, reports), default=(Kind.ERROR, str(error)))
    parallel.reset()
    return Failure(worst, cause, error, verdict, seconds)


def _kind(error: Exception) -> Kind | None:
    if isinstance(error, Interrupted):
        return None
    if isinstance(error, Again):
        return Kind.UNPROVEN if isinstance(error, Unproven) else Kind.AGAIN
    return Kind.INSEPARABLE if isinstance(error, Inseparable) else Kind.ERROR
