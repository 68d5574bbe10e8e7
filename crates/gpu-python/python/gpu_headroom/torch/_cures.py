"""Ways to run one row in less memory for the same result, and the choice among them."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from gpu_headroom.torch._logits import chunking, find_head
from gpu_headroom.torch._recompute import find_blocks, recomputing

# The log-probabilities are kept, and two gradients of their size meet them in backward.
_HEAD_COPIES = 3
# Of the room, what a prediction may fill. Allocators waste some.
_USABLE = 0.8
# After a failure, the next cure must be predicted to take no more than this share of the last.
_STEP_DOWN = 0.7
# The cured steps after which a plain one is tried again, and then four times as many.
_FIRST_TERM = 64


class Cure(NamedTuple):
    """Recomputes the first `blocks`, and may chunk the head and keep activations on the host."""

    blocks: int = 0
    chunks_head: bool = False
    offloads: bool = False

    def __bool__(self) -> bool:
        return any(self)

    def __str__(self) -> str:
        parts = [
            f"{self.blocks} blocks recomputed",
            "the loss in chunks",
            "activations on the host",
        ]
        return " and ".join(itertools.compress(parts, self))


@dataclass
class Costs:
    """Measured for one unit of a row's length: the bytes kept for backward, and the seconds."""

    kept: float = 0.0
    by_block: float = 0.0
    by_head: float = 0.0
    block_seconds: float = 0.0
    head_seconds: float = 0.0

    def peak(self, cure: Cure, length: int) -> float:
        kept = self.kept - cure.blocks * self.by_block - self.by_head
        head = 0.0 if cure.chunks_head else _HEAD_COPIES * self.by_head
        at_work = max(head, self.by_block if cure.blocks or cure.offloads else 0.0)
        return length * ((0.0 if cure.offloads else max(kept, 0.0)) + at_work)

    def seconds(self, cure: Cure) -> tuple[bool, float]:
        """Copying to the host and back is slower than any recomputing."""
        head = self.head_seconds if cure.chunks_head else 0.0
        return cure.offloads, cure.blocks * self.block_seconds + head


class Cures:
    """`fullest` is all that has been proven on this model, or `None` before any was needed."""

    def __init__(self, model: nn.Module) -> None:
        self.blocks = find_blocks(model)
        self.head = find_head(model, self.blocks)
        self.fullest: Cure | None = None
        self.costs = Costs()
        self.left_out: list[str] = []
        self._too_long, self._ceiling = math.inf, math.inf
        self._uses, self._term = 0, _FIRST_TERM

    def choose(self, length: int, room: float | None) -> Cure:
        """The cheapest that is expected to fit, which for a short row is none."""
        if not self.fullest:
            return Cure()
        room = math.inf if room is None else room
        if length < self._too_long and self.costs.peak(Cure(), length) <= room:
            return Cure()
        target = min(self._ceiling, _USABLE * room)
        ranges = (range(most + 1) for most in self.fullest)
        cures = (Cure(n, bool(head), bool(off)) for n, head, off in itertools.product(*ranges))
        fitting = (cure for cure in cures if cure and self.costs.peak(cure, length) < target)
        return min(fitting, key=self.costs.seconds, default=self.fullest)

    def failed(self, cure: Cure, length: int) -> None:
        self._too_long = min(self._too_long, length)
        peak = self.costs.peak(cure, length)
        self._ceiling = min(self._ceiling, peak * _STEP_DOWN if cure else peak * 0.9)

    def succeeded(self) -> None:
        """Memory that was short for a while must not cost time for ever."""
        self._uses += 1
        if self._uses == self._term:
            self._term *= 4
            self.forget()

    def forget(self) -> None:
        self._too_long = self._ceiling = math.inf

    @contextlib.contextmanager
    def applied(self, cure: Cure) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            # The last blocks are the first that backward frees, so they are best left alone.
            stack.enter_context(recomputing(self.blocks[: cure.blocks]))
            if cure.chunks_head and self.head is not None:
                stack.enter_context(chunking(self.head))
            if cure.offloads:
                is_pinned = torch.accelerator.is_available()
                stack.enter_context(torch.autograd.graph.save_on_cpu(pin_memory=is_pinned))
            yield
