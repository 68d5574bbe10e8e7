"""What to tell the user: how the run went, or why a step cannot fit."""

import math
import traceback
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from gpu_headroom._failures import add_note, classify, log
from gpu_headroom.torch._cures import Cure, Cures

# How many values the optimizers that have the most state keep for each weight.
_MOMENTS = 2


@dataclass
class Record:
    """`advice` words the settings that would avoid slices, given their `size` and `count`."""

    what: str
    advice: str
    steps: int = 0
    failures: int = 0
    seconds_lost: float = 0.0
    sizes: Counter[int] = field(default_factory=Counter)
    most_slices: int = 1
    cures: Counter[Cure] = field(default_factory=Counter)
    coupling: str | None = None

    def add(self, size: int, count: int, cure: Cure) -> None:
        self.steps += 1
        self.most_slices = max(self.most_slices, count)
        self.sizes.update([size] * (count > 1))
        self.cures.update([cure] * bool(cure))

    def tell(self) -> None:
        """Says what was learned since the last time, if any batch did not simply run."""
        if self.steps and (self.failures or self.sizes or self.cures):
            log.warning("%s", " ".join(self._sentences()))
        vars(self).update(vars(Record(self.what, self.advice)))

    def _sentences(self) -> Iterable[str]:
        yield (
            f"gpu_headroom: {self.what} ran out of memory {_some(self.failures, 'time', 's')} in "
            f"{_some(self.steps, 'batch', 'es')}, and lost {self.seconds_lost:.1f} s to retries "
            "and checks."
        )
        if self.sizes:
            used = ", ".join(f"{n} in slices of {size}" for size, n in sorted(self.sizes.items()))
            yield f"It ran {used}."
        if self.cures:
            yield f"It cured {sum(self.cures.values())}, the hardest with {max(self.cures)}."
            yield "Activation checkpointing, a chunked loss or shorter rows would avoid that."
        if self.sizes and self.coupling:
            yield f"A smaller batch may change the result, since {self.coupling}."
        elif self.sizes:
            advice = self.advice.format(size=min(self.sizes), count=self.most_slices)
            yield f"To avoid the retries, {advice}."


class _Held:
    """The bytes that a model holds, whatever its batch."""

    def __init__(self, model: nn.Module, optimizer: Any, trains: bool = True) -> None:
        self.weights = _size(model.parameters())
        self.gradients = _size(p for p in model.parameters() if p.requires_grad) * trains
        states = getattr(optimizer, "state", {}).values()
        made = _size(value for values in states for value in values.values())
        is_adam = "adam" in type(getattr(optimizer, "optimizer", optimizer)).__name__.lower()
        self.state = max(made, _MOMENTS * self.gradients * is_adam)
        self.to_come = 0 if made else self.state

    def __str__(self) -> str:
        return (
            f"  weights          {_bytes(self.weights)}\n"
            f"  gradients        {_bytes(self.gradients)}\n"
            f"  optimizer state  {_bytes(self.state)}" + ", not yet made" * bool(self.to_come)
        )


def explain(
    model: nn.Module, optimizer: Any, cures: Cures, length: int, room: int | None, trains: bool
) -> str:
    """Why a single row does not fit, in numbers, and what would change that."""
    held = _Held(model, optimizer, trains)
    plain, cured = (cures.costs.peak(cure, length) for cure in (Cure(), cures.fullest or Cure()))
    lines = [
        f"gpu_headroom: one row of length {length} does not fit.",
        str(held),
        f"  activations      {f'about {_bytes(plain)}' if plain else 'not measured'}"
        + (f", or {_bytes(cured)} with {cures.fullest}" if cures.fullest else ""),
    ]
    if room is not None:
        lines.append(f"  room             {_bytes(room)}, beside the weights and the state")
    lines += [f"{reason}." for reason in cures.left_out]
    if room is not None:
        lines.append(_remedies(room - held.to_come, held, cured, length))
    return "\n".join(lines)


def explain_optimizer(error: BaseException, model: nn.Module, optimizer: Any) -> None:
    """Adds the numbers to an error, if that is an optimizer's running out of memory."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    is_inside = any(isinstance(frame.f_locals.get("self"), Optimizer) for frame in frames)
    # Lightning runs the whole step inside the optimizer's.
    is_explained = any("  weights " in note for note in getattr(error, "__notes__", ()))
    if is_inside and not is_explained and classify(error).smaller_batch_can_help:
        add_note(
            error,
            "gpu_headroom: the optimizer ran out of memory, which no smaller batch can help.\n"
            f"{_Held(model, optimizer)}\n"
            "An adapter such as LoRA, sharding, or an optimizer with less state would take less.",
        )


def _remedies(room: int, held: _Held, activations: float, length: int) -> str:
    gradients, state = held.gradients, held.state
    lack = gradients + activations - room
    if lack <= 0:
        return "These do not fill the room, so something else takes it: try a shorter length."
    remedies = []
    if activations and (fitting := int(0.8 * length * (room - gradients) / activations)) > 0:
        remedies.append(f"a length of about {fitting}")
    if lack < gradients + state:
        remedies.append(f"an adapter such as LoRA, which frees {_bytes(gradients + state)}")
    if lack < state:
        remedies.append(f"an optimizer with less state, such as SGD or Adafactor ({_bytes(state)})")
    if lack < (total := held.weights + gradients + state):
        remedies.append(f"sharding over {math.ceil(total / (total - lack))} times as many devices")
    return f"It would fit with {'; or '.join(remedies or ['a smaller model or a larger device'])}."


def _some(count: int, noun: str, plural_ending: str) -> str:
    return f"{count} {noun}{plural_ending * (count != 1)}"


def _size(values: Iterable[object]) -> int:
    tensors = (value for value in values if isinstance(value, Tensor))
    return sum((t.to_local() if hasattr(t, "to_local") else t).nbytes for t in tensors)


def _bytes(count: float) -> str:
    power = min(int(math.log(max(count, 1), 1024)), 3)
    return f"{count / 1024**power:.{min(power, 1)}f} {('B', 'KiB', 'MiB', 'GiB')[power]}"
