"""A synthetic job: what its batches take, and the fixed size that is best in hindsight."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

MIB = 1 << 20
# Where running out kills, the best size is reckoned in this share of the room.
FATAL_SHARE = 1 / 5


@dataclass(frozen=True)
class Job:
    """Sizes are in bytes. xtask/examples/real_job.rs reads the same fields."""

    room: int
    # What each item adds to a call's memory.
    weights: Sequence[int]
    # A call takes its memory in this many requests, so the refused one is only part of the need.
    pieces: int
    call_seconds: float
    byte_seconds: float
    # What every call takes, whatever its size.
    fixed: int = 0
    # What calls take besides, until one has succeeded.
    warm_up: int = 0
    # Whether each item takes as much as the heaviest of its batch.
    padded: bool = False
    has_lengths: bool = False
    # The items' memory is rounded up to a multiple of this.
    step: int = 1
    # If not zero, the items come from an iterator, and each holds this much of the host's memory.
    payload: int = 0
    # What a neighbour holds while the count of finished items is within one of `visits`.
    neighbour: int = 0
    visits: Sequence[tuple[int, int]] = ()

    def weight(self, batch: Sequence[int]) -> int:
        weights = [self.weights[index] for index in batch]
        return len(weights) * max(weights) if self.padded else sum(weights)

    def need(self, batch: Sequence[int], is_first: bool) -> int:
        steps = -(-self.weight(batch) // self.step)
        return self.fixed + is_first * self.warm_up + steps * self.step

    def cost(self, batch: Sequence[int]) -> float:
        """The seconds that a call takes."""
        return self.call_seconds + self.weight(batch) * self.byte_seconds

    def neighbour_takes(self, done: int) -> int:
        return self.neighbour * any(start <= done < end for start, end in self.visits)

    def batches(self, size: int) -> Iterator[range]:
        count = len(self.weights)
        return (range(start, min(start + size, count)) for start in range(0, count, size))

    def best_size(self, share: float, is_host_memory: bool) -> int:
        """The largest size that never fails, when items may take `share` of what is left to them.

        What a batch's heaviest item would take alone comes off the room first. Otherwise a fixed
        cost or one giant would leave nothing of a fifth, and any number of calls would pass.
        """

        def fits(batch: range) -> bool:
            alone, whole = (
                self.need(items, batch.start == 0) + is_host_memory * self.payload * len(items)
                for items in ([max(batch, key=self.weights.__getitem__)], batch)
            )
            return whole - alone <= share * (self.room - self.neighbour_takes(batch.start) - alone)

        # A size may fit by luck where a smaller does not, but never if its first batch fails.
        sizes = range(1, len(self.weights) + 1)
        most = bisect.bisect(sizes, False, key=lambda size: not fits(range(size)))
        return next((n for n in range(most, 1, -1) if all(map(fits, self.batches(n)))), 1)
