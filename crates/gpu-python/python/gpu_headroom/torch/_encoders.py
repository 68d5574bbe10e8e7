"""Running the modules in slices and the loss on the whole batch, for rows that affect each other.

This is GradCache (Gao et al., 2021) in the form of checkpointing. Each slice of a module's call
keeps only its outputs. The step's own code sees them joined, and in the backward pass each slice is
computed again and given its rows of their gradient.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gpu_headroom._failures import classify
from gpu_headroom._rows import leaves
from gpu_headroom.torch import _probe
from gpu_headroom.torch._batch import Batch, is_plain, refill
from gpu_headroom.torch._formulas import Recorder
from gpu_headroom.torch._merging import Results
from gpu_headroom.torch._patches import patched
from gpu_headroom.torch._ranks import Again, Interrupted
from gpu_headroom.torch._recompute import recomputed
from gpu_headroom.torch._refusals import Inseparable, batch_norm_in
from gpu_headroom.torch._state import Snapshot


class Encoders:
    """Slices the outermost calls that keep their rows apart. Of any other, it tries the inner."""

    def __init__(self, roots: Sequence[nn.Module], allow_batch_norm: bool) -> None:
        self._roots, self._allow_batch_norm = roots, allow_batch_norm
        self._proofs: dict[nn.Module, _probe.Proof | None] = {}
        self._is_inside = False
        self._seen_inside: set[nn.Module] = set()

    @contextlib.contextmanager
    def sliced(self, count: int) -> Iterator[None]:
        # A lone layer keeps no more than its input, which slices would keep too.
        inner = (
            m for root in self._roots for m in root.modules() if any(True for _ in m.children())
        )
        with contextlib.ExitStack() as stack:
            for module in dict.fromkeys([*self._roots, *inner]):
                # Outside the module's hooks, so that they too see slices.
                call = partial(self._call, module, module._call_impl, count)
                stack.enter_context(patched(module, "_call_impl", call))
            stack.callback(self._seen_inside.clear)
            yield

    def _call(
        self, module: nn.Module, forward: Any, count: int, /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._is_inside:
            self._seen_inside.add(module)
        # A checkpoint inside a slice runs again from the backward pass.
        is_recomputed = torch._C._current_graph_task_id() != -1 and module in self._seen_inside
        if self._is_inside or is_recomputed:
            return forward(*args, **kwargs)
        # Flat, since a list among a module's arguments is no column of rows.
        batch = Batch.of(tuple(leaves((args, kwargs))))
        frame = refill((args, kwargs), [None] * len(batch.data))

        def call(data: Any, _: object = None) -> Any:
            args, kwargs = refill(frame, data)
            with patched(self, "_is_inside", True):
                return forward(*args, **kwargs)

        can_slice = all(isinstance(leaf, Tensor) or is_plain(leaf) for leaf in batch.data)
        if batch.rows < 2 or not can_slice:
            return forward(*args, **kwargs)
        if module not in self._proofs:
            self._proofs[module] = self._prove(module, call, batch, batch.rows // count)
        if (proof := self._proofs[module]) is None:
            return forward(*args, **kwargs)
        parts = [_run(module, call, batch, rows) for rows in batch.slices(count)]
        if any(part.shape != parts[0].shape for part in parts):
            self._proofs[module] = None
            raise Again
        if parts[0].shape not in proof.outputs:  # It was called in a new way.
            more = self._prove(module, call, batch, batch.rows // count)
            if more is None or parts[0].shape not in more.outputs:
                self._proofs[module] = None
                raise Again
            proof.add(more)
        return proof.outputs[parts[0].shape].merge(parts)

    def _prove(
        self, module: nn.Module, call: Callable[..., Any], batch: Batch, size: int
    ) -> _probe.Proof | None:
        if not self._allow_batch_norm and batch_norm_in(module):
            return None
        take_snapshot = partial(Snapshot, [module])
        for sample, is_cut in _probe.samples(batch, size):
            try:
                return _probe.compare(call, sample, take_snapshot)
            except Interrupted:
                raise
            except Exception as error:
                is_full = classify(error).smaller_batch_can_help
                if isinstance(error, Inseparable) or not (is_cut or is_full):
                    return None
        try:
            return _probe.inspect(call, batch, take_snapshot)
        except Inseparable:
            return None


def _run(module: nn.Module, call: Callable[..., Any], batch: Batch, rows: slice) -> Results:
    recorder = Recorder()

    def forward() -> Any:
        with recorder:
            return call(batch.fresh(rows))

    return Results.of(recomputed(module, forward), rows.stop - rows.start, recorder)
