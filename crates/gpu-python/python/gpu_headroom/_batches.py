"""`map_batches`."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from gpu_headroom._isolate import Isolated
from gpu_headroom._items import Items, Lengths
from gpu_headroom._loop import InProcess, Runner, default_patience, drive, log
from gpu_headroom._memory import Meter
from gpu_headroom._native import Job, Policy
from gpu_headroom._progress import progress_bar
from gpu_headroom._stderr import Watch

R = TypeVar("R")


def map_batches(
    fn: Callable[[Any], Iterable[R]],
    items: Iterable[Any],
    *,
    lengths: Lengths | None = None,
    sort: bool = True,
    min_size: int = 1,
    max_size: int | None = None,
    multiple_of: int = 1,
    max_skipped: int = 0,
    patience: float | None = None,
    device: object = None,
    progress: bool | None = None,
    isolate: bool = False,
    time_limit: float = 600.0,
) -> list[R]:
    """Calls `fn` on batches that fit in memory, and returns one result an item, in their order.

    A batch that runs out of memory is run again smaller, so `fn` may see an item more than once
    and must not change its batch. Any other exception passes through, and so does the last
    failure if nothing fits.

    >>> map_batches(lambda batch: [word.upper() for word in batch], ["a", "bc"], lengths=len)
    ['A', 'BC']

    Args:
        fn: Takes a batch, and returns one result for each of its items: a list, array or tensor.
            The batch is rows of `items` if that is an array or a tensor, and otherwise a list.
        items: A collection or an iterator. An iterator is read only a little ahead.
        lengths: Each item's tokens, atoms or points, or a function that gives an item's. Batches
            are then sized by their padded size.
        sort: Whether items that have lengths run longest first, which saves padding.
        min_size: The least size of a batch, unless fewer items are left.
        max_size: The greatest size of a batch.
        multiple_of: Sizes are multiples of this, as long as that many fit.
        max_skipped: How many items that do not fit even alone may get `None` as their result.
        patience: The seconds to wait for memory when nothing fits. By default a minute on an
            accelerator that others use, and otherwise a second.
        device: Whose memory to read: "cpu", "cuda:1", "npu" or a `torch.device`. By default
            torch's current accelerator once it is in use, and until then the process's.
        progress: Whether to show a bar. By default, on a terminal or in a notebook.
        isolate: Whether `fn` runs in a supervised process, where an abort, a kill or a hang costs
            one batch. `fn`, the batches and the results are pickled.
        time_limit: The seconds that an isolated call may take.
    """
    source, policy = Items(items, lengths), Policy.for_host()
    job = Job(
        source.pairs,
        source.total,
        policy,
        sort=sort and lengths is not None,
        min_size=min_size,
        max_size=max_size,
        multiple_of=multiple_of,
        max_skipped=max_skipped,
        patience=default_patience() if patience is None else patience,
    )
    name = None if device is None else str(device)
    with contextlib.ExitStack() as stack:
        move_bar = stack.enter_context(progress_bar(source.total, progress))
        runner: Runner
        if isolate:
            runner = Isolated(fn, name, policy.move_to_device, time_limit)
            stack.callback(runner.close)
        else:
            runner = InProcess(fn, stack.enter_context(Watch()), Meter(name, policy.move_to_device))
        drive(job, runner, source.gather, move_bar)
        if move_bar is not None:
            move_bar(job.settled)
    if job.skipped:
        log.warning("these items do not fit even alone, and have None as results: %s", job.skipped)
    return job.results
