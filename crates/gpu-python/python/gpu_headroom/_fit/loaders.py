"""Data loaders run in this process, and end early with the largest batch that they have."""

import copy
import math
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from . import sites
from .ledger import ledger
from .loops import Loop, Watch, periodic
from .patches import Function, around

_SECONDS_TO_SCAN = 10
_ALIKE_TO_BE_SURE = 16


class Batches:
    is_last = False
    """Whether the latest batch of any loader was the last before a cut."""

    def __init__(self, batches: Iterator[Any], length: int | None) -> None:
        self._batches = batches
        self._watch = Watch(length, sees_sizes=True)
        self._given = 0
        self._sizes: set[int] = set()
        self._ending: list[Any] | None = None

    def __iter__(self) -> "Batches":
        return self

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def __next__(self) -> Any:
        # A script that calls `next` itself does not expect an end.
        can_end = not sites.is_users(sys._getframe(1).f_code.co_filename)
        Loop.delegations += can_end
        if can_end and self._given and self._ending is None and self._watch.has_seen_enough():
            self._ending = self._largest_twice()
            periodic.bring_forward(self._watch)
        if self._ending is None:
            batch = next(self._batches)
            self._sizes.add(_elements(batch))
        elif self._ending:
            batch = self._ending.pop()
        else:
            if self._given != self._watch.length:
                self._watch.cut(self._given)
            raise StopIteration
        self._given += 1
        Batches.is_last = self._ending == []
        return batch

    def _largest_twice(self) -> list[Any]:
        """Twice, as the second meets what the first leaves: outputs, or accumulated gradients."""
        deadline = time.process_time() + _SECONDS_TO_SCAN
        largest, most, scanned = None, -1, 0
        for scanned, batch in enumerate(self._batches, 1):
            self._sizes.add(size := _elements(batch))
            if size > most:
                largest, most = batch, size
            is_late = time.process_time() > deadline
            if is_late or (len(self._sizes) == 1 and scanned >= _ALIKE_TO_BE_SURE):
                if len(self._sizes) > 1:
                    count = self._given + scanned
                    ledger.guess(f"the largest of the first {count} batches stands for them all")
                break
        return [copy.deepcopy(largest) for _ in range(min(scanned, 2))]


def _elements(batch: object) -> int:
    if isinstance(batch, torch.Tensor):
        return batch.numel()
    if isinstance(batch, (str, bytes)):
        return len(batch)
    if isinstance(batch, Mapping):
        return sum(map(_elements, batch.values()))
    if isinstance(batch, (list, tuple)):
        return sum(map(_elements, batch))
    return math.prod(getattr(batch, "shape", ()))


def install() -> None:
    @around(DataLoader, "__iter__")
    def _(iterate: Function, loader: DataLoader[Any]) -> Batches:
        # Workers change nothing on the card, and would each start torch again.
        vars(loader).update(num_workers=0, pin_memory=False, persistent_workers=False, timeout=0)
        try:
            length = len(loader)
        except (TypeError, NotImplementedError):
            length = None
        return Batches(iterate(loader), length)
