"""The models whose step cannot be run again, and those whose batch cannot be split."""

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel


class Inseparable(Exception):
    """The results of slices do not make up the whole batch's. The message says why."""


def refuse(what: str, why: str = "it is untested") -> ValueError:
    return ValueError(f"gpu_headroom cannot run {what}: {why}.")


def refuse_unrepeatable(model: nn.Module) -> None:
    """Raises if a pass that is thrown away could leave a mark on the weights or on other ranks."""
    is_sharded = False
    for name, module in model.named_modules():
        if what := _unsupported(module, is_outermost=module is model):
            raise refuse(f"{what} (at {name})" if name else what)
        is_sharded = is_sharded or is_fully_sharded(module)
    for name, parameter in model.named_parameters():
        mesh = getattr(parameter, "device_mesh", None)
        if mesh is not None and (mesh.ndim > 1 or not is_sharded):
            raise refuse(f"tensor parallelism or hybrid sharding (the DTensor {name})")
        if parameter._post_accumulate_grad_hooks or hasattr(parameter, "_in_backward_optimizers"):
            raise refuse(
                f"{name}, which has an optimizer or a post-accumulate hook in backward",
                "that would act on a part of the gradient",
            )


def batch_norm_in(model: nn.Module) -> str | None:
    """Says which layer normalises by the batch, if one does."""
    for name, module in model.named_modules():
        if isinstance(module, _BatchNorm) and (module.training or module.running_mean is None):
            return (
                f"the BatchNorm {name!r} normalises by the batch, as in training mode (put it in "
                "eval mode, or pass allow_batch_norm=True to normalise by slice)"
            )
    return None


def is_fully_sharded(module: nn.Module) -> bool:
    # By its method, since importing FSDP takes long.
    return hasattr(type(module), "set_requires_gradient_sync")


def _unsupported(module: nn.Module, is_outermost: bool) -> str | None:
    kind = type(module)
    if kind.__name__ == "FullyShardedDataParallel":
        return "FSDP1, unlike fully_shard"
    if kind.__module__.startswith("deepspeed"):
        return "DeepSpeed"
    if any(base.__module__.startswith("torch.distributed._composable") for base in kind.__bases__):
        return "a composable distributed module"
    if isinstance(module, nn.SyncBatchNorm | nn.DataParallel):
        return kind.__name__
    if not isinstance(module, DistributedDataParallel):
        return None
    if not is_outermost:
        return "DistributedDataParallel inside another module (compile first, then wrap)"
    # The log is the one place that lists built-in hooks too.
    has_hook = module._get_ddp_logging_data().get("comm_hook")  # type: ignore[no-untyped-call]
    if has_hook or hasattr(module, "buffer_hook") or module._delay_all_reduce_params:
        return "DistributedDataParallel with a communication hook"
    if module._join_config.enable:
        return "DistributedDataParallel under Join"
    if any(getattr(inner, "sparse", False) is True for inner in module.modules()):
        return "DistributedDataParallel with sparse gradients"
    return None
