"""The script runs as the first rank of a job whose other ranks are not there."""

import os
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from .ledger import Role, ledger
from .patches import Function, always, around, nothing
from .steps import mark


class _Silent:
    """Stands in for an object of which nothing is asked but to take calls."""

    __init__ = nothing

    def __getattr__(self, name: str) -> Function:
        return nothing


class _Logger(_Silent):
    _get_ddp_logging_data = always(SimpleNamespace(strs_map={}, ints_map={}))


class _Reducer(_Silent):
    """The buckets of `DistributedDataParallel`. The real reducer times itself on the card."""

    def __init__(
        self, parameters: list[torch.Tensor], buckets: list[list[int]], *rest: Any
    ) -> None:
        self._buckets = [[parameters[index] for index in bucket] for bucket in buckets]
        gradient_as_bucket_view = rest[5]
        self._flats: list[torch.Tensor] = []
        for bucket in self._buckets:
            counts = [parameter.numel() for parameter in bucket]
            self._flats.append(bucket[0].new_empty(sum(counts)))
            if gradient_as_bucket_view:
                for parameter, view in zip(
                    bucket, torch.split(self._flats[-1], counts), strict=True
                ):
                    _keep_gradient_in(view.view(parameter.shape), parameter)
        mark(self._flats, Role.GRADIENTS)


def _keep_gradient_in(view: torch.Tensor, parameter: Any) -> None:
    parameter.register_post_accumulate_grad_hook(lambda tensor: setattr(tensor, "grad", view))


def install(ranks: int) -> None:
    if ranks > 1:
        os.environ.update(RANK="0", LOCAL_RANK="0", GROUP_RANK="0", MASTER_ADDR="localhost")
        os.environ.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks), MASTER_PORT="29500")
        os.environ.update(TORCHELASTIC_RUN_ID="none")

    def start(init: Function, *args: Any, world_size: int = -1, **kwargs: Any) -> None:
        ledger.guess("other ranks send what this one has; NCCL's own buffers are not counted")
        init("fake", rank=0, world_size=world_size if world_size > 0 else ranks)

    def group(new_group: Function, ranks: Any = None, *args: Any, **kwargs: Any) -> Any:
        return new_group(ranks, **{**kwargs, "backend": "fake"})

    for module in (dist, dist.distributed_c10d, dist.device_mesh):
        around(module, "init_process_group")(start)
    around(dist, "new_group")(group)
    for name, replacement in {"Reducer": _Reducer, "Logger": _Logger}.items():
        setattr(dist, name, replacement)

    @around(torch.multiprocessing, "spawn")
    def _(spawn: Function, fn: Function, args: Any = (), *rest: Any, **options: Any) -> None:
        fn(0, *args)
