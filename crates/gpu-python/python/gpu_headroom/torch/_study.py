"""Trying each cure beside the plain path on a small input: is it the same, and what is saved?"""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from gpu_headroom._rows import leaves
from gpu_headroom.torch._batch import Batch, Call
from gpu_headroom.torch._cures import Costs, Cure, Cures
from gpu_headroom.torch._formulas import Recorder
from gpu_headroom.torch._patches import patched
from gpu_headroom.torch._state import device_of

# Runs work on every rank from the step's first state, and throws its gradients away. It returns
# why the work failed, if it did on any rank.
Rehearse = Callable[[Callable[[], None]], str | None]

# Of each gradient, so many values are compared, and its norm.
_SAMPLED = 1024
_TOLERANCE, _COARSE_TOLERANCE = 1e-4, 3e-2


@dataclass
class _Outcome:
    values: dict[str, Tensor] = field(default_factory=dict)
    kept: dict[int, int] = field(default_factory=dict)
    seconds: dict[nn.Module, float] = field(default_factory=dict)
    head_bytes: int = 0
    is_coarse: bool = False


class Study:
    def __init__(self, cures: Cures, model: nn.Module, call: Call, rehearse: Rehearse) -> None:
        self._cures, self._model, self._call, self._rehearse = cures, model, call, rehearse

    def prove(self, batch: Batch, earlier: Batch | None) -> None:
        """Sets what `cures` may use. `earlier` is a batch whose rows fitted."""
        cures = self._cures
        cures.left_out.clear()
        samples = [
            batch.sample(2).shortened(64),
            batch.shortened(16),
            batch.sample(1).shortened(16),
        ]
        for sample in [*samples, (earlier or samples[-1]).sample(1)]:
            plain = _Outcome()
            if self._rehearse(lambda: self._run(sample, Cure(), plain)) is None:  # noqa: B023
                break
        else:
            cures.left_out.append("No input that fits was found to check a cure on")
            return
        is_host = device_of(self._model).type == "cpu"
        rungs = {
            "Recomputing": Cure(blocks=len(cures.blocks)),
            "The loss in chunks": Cure(chunks_head=cures.head is not None),
            "Keeping activations on the host": Cure(offloads=not is_host),
        }
        blocks, head, host = (self._try(name, cure, sample, plain) for name, cure in rungs.items())
        cures.fullest = Cure(len(cures.blocks) * bool(blocks), bool(head), bool(host))
        units, count, kept = sample.rows * sample.length, len(cures.blocks) or 1, _kept(plain)
        cures.costs = Costs(
            kept=kept / units,
            by_block=max(kept - _kept(blocks or plain), 0) / count / units,
            by_head=max(kept - _kept(head or plain), plain.head_bytes * bool(head)) / units,
            block_seconds=sum(plain.seconds.get(block, 0) for block in cures.blocks)
            / count
            / units,
            # Its softmax takes about as long as its product.
            head_seconds=2 * plain.seconds.get(cures.head or self._model, 0) / units,
        )

    def _try(self, name: str, cure: Cure, sample: Batch, plain: _Outcome) -> _Outcome | None:
        cured = _Outcome()

        def check() -> None:
            self._run(sample, cure, cured)
            _require_same(plain, cured)

        if cure and (cause := self._rehearse(check)) is not None:
            self._cures.left_out.append(f"{name} was left out ({cause})")
            return None
        return cured if cure else None

    def _run(self, sample: Batch, cure: Cure, outcome: _Outcome) -> None:
        weights = {_storage(parameter) for parameter in self._model.parameters()}

        def keep(tensor: Tensor) -> Tensor:
            if type(tensor) is Tensor and not isinstance(tensor._base, nn.Parameter):
                storage = tensor.untyped_storage()
                if storage.data_ptr() not in weights:
                    outcome.kept[storage.data_ptr()] = storage.nbytes()
            return tensor.detach()

        def weigh(loss: Tensor) -> Tensor:
            if not loss.isfinite().all():
                raise ValueError("the loss is not finite")
            return loss

        recorder = Recorder()
        with (
            torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor),
            self._cures.applied(cure) if cure else self._timing(outcome),
            contextlib.nullcontext() if cure else recorder,
        ):
            outputs = self._call(sample.fresh(), weigh)
        outcome.is_coarse = recorder.is_coarse
        results = (leaf for leaf in leaves(outputs) if isinstance(leaf, Tensor))
        named: list[tuple[str, Tensor | None]] = [
            *((f"output {index}", result) for index, result in enumerate(results)),
            *((f"the gradient of {name}", p.grad) for name, p in self._model.named_parameters()),
            *((f"the buffer {name}", buffer) for name, buffer in self._model.named_buffers()),
        ]
        outcome.values = {name: _digest(value) for name, value in named if value is not None}
        outcome.values["the random state"] = torch.rand(4, device=device_of(self._model)).cpu()

    @contextlib.contextmanager
    def _timing(self, outcome: _Outcome) -> Iterator[None]:
        def timed(module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
            def call(*args: Any, **kwargs: Any) -> Any:
                start = _clock()
                result = forward(*args, **kwargs)
                outcome.seconds[module] = outcome.seconds.get(module, 0.0) + _clock() - start
                if module is self._cures.head and isinstance(result, Tensor):
                    outcome.head_bytes = result.nbytes
                return result

            return call

        modules: Sequence[nn.Module | None] = [*self._cures.blocks, self._cures.head]
        with contextlib.ExitStack() as stack:
            for module in modules:
                if module is not None:
                    stack.enter_context(patched(module, "forward", timed(module, module.forward)))
            yield


def _clock() -> float:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
        return time.perf_counter()
    return time.process_time()


def _kept(outcome: _Outcome) -> int:
    return sum(outcome.kept.values())


def _storage(parameter: Tensor) -> int:
    return parameter.untyped_storage().data_ptr() if type(parameter) is nn.Parameter else 0


def _digest(tensor: Tensor) -> Tensor:
    """Stands for a tensor in a comparison, since a copy of every gradient might not fit."""
    local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    flat = (local.coalesce().values() if local.is_sparse else local).detach().flatten()
    flat = flat if flat.is_floating_point() else flat.float()
    sampled = flat[:: len(flat) // _SAMPLED | 1]
    return torch.cat([sampled, torch.linalg.vector_norm(flat)[None]]).cpu().double().nan_to_num()


def _require_same(plain: _Outcome, cured: _Outcome) -> None:
    tolerance = _COARSE_TOLERANCE if plain.is_coarse else _TOLERANCE
    gradients = (value[-1] for name, value in plain.values.items() if "gradient" in name)
    # A gradient that should be nothing, as a key's bias has, is all rounding.
    floor = 1e-3 * float(max(gradients, default=0.0))
    for name in plain.values.keys() | cured.values.keys():
        expected, got = plain.values.get(name), cured.values.get(name)
        if expected is None or got is None or expected.shape != got.shape:
            raise ValueError(f"{name} differs")
        if (expected - got).norm() > tolerance * max(float(expected.norm()), floor):
            raise ValueError(f"{name} differs")
