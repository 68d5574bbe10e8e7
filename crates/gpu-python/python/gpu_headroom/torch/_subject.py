"""What an adapter tells the stepper: the model, what surrounds it, and the user's options."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from gpu_headroom.torch._parallel import Parallel
from gpu_headroom.torch._report import Record
from gpu_headroom.torch._state import Snapshot


@dataclass(frozen=True)
class Options:
    allow_batch_norm: bool = False
    max_size: int | None = None
    patience: float | None = None


@dataclass
class Subject:
    """What is being run.

    Attributes:
        helpers: Other modules that the step calls, such as a reference model or a loss.
        counters: Attributes that a pass adds to, by owner and name.
        coupling: Why the step's own code must see the whole batch, if that is known.
        is_native: Whether a whole batch goes through the model's own wrapper.
    """

    model: nn.Module
    parallel: Parallel
    record: Record
    trains: bool = True
    optimizer: Callable[[], Any] = lambda: None
    helpers: Sequence[nn.Module] = ()
    counters: Sequence[tuple[object, str]] = ()
    coupling: str | None = None
    is_native: bool = True

    def parameters(self) -> list[Tensor]:
        groups = getattr(self.optimizer(), "param_groups", [])
        stepped = (parameter for group in groups for parameter in group["params"])
        return list(dict.fromkeys([*self.model.parameters(), *stepped]))

    def snapshot(self) -> Snapshot:
        return Snapshot([self.model, *self.helpers], self.counters)
