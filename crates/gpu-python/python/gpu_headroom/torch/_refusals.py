"""The models whose step cannot be split or run again."""

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

_NO_COLLECTIVES = "A rank that retries would repeat its collectives, and hang the others."


def refuse_unrepeatable(model: nn.Module) -> None:
    """Raises if forward or backward would talk to other ranks, or change the weights."""
    for name, module in model.named_modules():
        if what := _collective_in(module, is_outermost=module is model):
            where = f" (at {name})" if name else ""
            raise ValueError(f"TrainStep cannot run {what}{where}. {_NO_COLLECTIVES}")
    for name, parameter in model.named_parameters():
        if type(parameter).__name__ == "DTensor":
            raise ValueError(f"TrainStep cannot run the DTensor {name}. {_NO_COLLECTIVES}")
        if parameter._post_accumulate_grad_hooks or hasattr(parameter, "_in_backward_optimizers"):
            raise ValueError(
                f"TrainStep cannot run {name}, which has an optimizer or a post-accumulate hook "
                "in backward: that would act on a part of the gradient."
            )


def refuse_batch_norm(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, _BatchNorm) and (module.training or module.running_mean is None):
            raise ValueError(
                f"the BatchNorm {name!r} normalises by the batch, as in training mode, so "
                "micro-batches would change the gradients. Put it in eval mode, or pass "
                "allow_batch_norm=True."
            )


def _collective_in(module: nn.Module, is_outermost: bool) -> str | None:
    # By name, since importing FSDP takes long.
    homes = [kind.__module__ for kind in type(module).__mro__]
    if any(home.startswith("torch.distributed.fsdp") for home in homes):
        return "FSDP"
    if any(home.startswith("torch.distributed._composable") for home in homes):
        return "a composable distributed module"
    if isinstance(module, nn.SyncBatchNorm):
        return "SyncBatchNorm"
    if not isinstance(module, DistributedDataParallel):
        return None
    if not is_outermost:
        return "DistributedDataParallel inside another module; compile first, then wrap"
    # The log is the one place that lists built-in hooks too.
    has_hook = module._get_ddp_logging_data().get("comm_hook")  # type: ignore[no-untyped-call]
    if has_hook or hasattr(module, "buffer_hook") or module._delay_all_reduce_params:
        return "DistributedDataParallel with a communication hook"
    if module._join_config.enable:
        return "DistributedDataParallel under Join"
    if any(getattr(inner, "sparse", False) is True for inner in module.modules()):
        return "DistributedDataParallel with sparse gradients"
    return None
