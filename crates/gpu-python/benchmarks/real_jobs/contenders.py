"""The loops that are compared. Each runs a function over the items, and gives their results."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import gpu_headroom

# accelerate's default. toma has none.
_PEERS_START = 128
# How torch, oneDNN, C++ and JAX's CPU kernels say that memory ran out.
_SIGNS = (
    "can't allocate memory",
    "could not create a primitive",
    "bad_alloc",
    "out of memory",
    "ynnpack operation failed",
)


@dataclass
class Work:
    fn: Callable[[list[Any]], Iterable[Any]]
    items: Iterable[Any]
    count: int
    lengths: Callable[[Any], int] | None = None
    # The seconds that the latest call was meant to take, where that is known.
    cost: Callable[[], float] = lambda: 0.0


Contender = Callable[[Work], list[Any]]


class _Feed:
    """A plain loop that goes on where a failure was, which spares the peers a new start."""

    def __init__(self, work: Work) -> None:
        self._work, self._items = work, iter(work.items)
        self._waiting: list[Any] = []
        self.results: list[Any] = []

    def run(self, size: int) -> None:
        try:
            self._waiting += itertools.islice(self._items, max(0, size - len(self._waiting)))
            self.results.extend(self._work.fn(self._waiting[:size]))
        except (MemoryError, RuntimeError) as error:
            if is_out_of_memory(error):
                # The peers know only torch's words for it.
                raise RuntimeError("DefaultCPUAllocator: can't allocate memory") from None
            raise
        del self._waiting[:size]

    def finish(self, size: int) -> list[Any]:
        for _ in range(len(self.results), self._work.count, size):
            self.run(size)
        return self.results


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in _SIGNS)


def ours(work: Work) -> list[Any]:
    return gpu_headroom.map_batches(work.fn, work.items, lengths=work.lengths, progress=False)


def fixed(size: int, work: Work) -> list[Any]:
    return _Feed(work).finish(size)


def with_accelerate(work: Work) -> list[Any]:
    import accelerate

    feed = _Feed(work)
    accelerate.find_executable_batch_size(feed.finish, _PEERS_START)()
    return feed.results


def with_toma(work: Work) -> list[Any]:
    import toma

    feed = _Feed(work)
    toma.explicit.range(lambda start, end: feed.run(end - start), 0, work.count, _PEERS_START)
    return feed.results


def longest_first(contender: Contender, work: Work) -> list[Any]:
    """Sorts for a loop that does not, if the items have lengths."""
    if (length := work.lengths) is None:
        return contender(work)
    order, items = zip(
        *sorted(enumerate(work.items), key=lambda pair: -length(pair[1])), strict=True
    )
    by_index = dict(zip(order, contender(replace(work, items=items)), strict=True))
    return [by_index[index] for index in range(work.count)]


PEERS: dict[str, Contender] = {"accelerate": with_accelerate, "toma": with_toma}
