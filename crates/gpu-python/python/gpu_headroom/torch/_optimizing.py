"""The optimizer's step, which cannot be retried and must not leave the ranks apart."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gpu_headroom._failures import add_note
from gpu_headroom.torch._parallel import Parallel, Replicated
from gpu_headroom.torch._ranks import Ranks
from gpu_headroom.torch._report import explain_optimizer


def step_optimizer(optimizer: torch.optim.Optimizer, model: nn.Module, parallel: Parallel) -> None:
    """Steps on every rank, or raises on every rank. Either way the gradients are cleared."""
    ranks, had_state, has_begun = parallel.ranks, bool(optimizer.state), False
    has_ended = False

    def begin(*_: object) -> None:
        nonlocal has_begun
        # As the last hook, so that no rank moves a weight if an earlier one failed on any.
        ranks.most()
        has_begun = True

    def step() -> None:
        nonlocal has_ended
        with optimizer.register_step_pre_hook(begin):
            optimizer.step()
        has_ended = True

    try:
        ranks.together(step)
    except Exception as error:
        explain_optimizer(error, model, optimizer)
        state = "The weights are as they were."
        if any(ranks.gather(has_begun)):
            state = "It may have moved some of the weights."
            if not had_state:
                optimizer.state.clear()
            if isinstance(parallel, Replicated):
                _copy_from(ranks.gather(has_ended).index(False), optimizer, parallel.ranks)
        note = f"gpu_headroom: the optimizer's step failed, and the batch was dropped. {state}"
        add_note(error, note)
        raise
    finally:
        optimizer.zero_grad()


@torch.no_grad()
def _copy_from(rank: int, optimizer: torch.optim.Optimizer, ranks: Ranks) -> None:
    """Gives every rank the weights and the state of one that did not finish."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    states = (optimizer.state.get(parameter, {}) for parameter in parameters)
    state = [value for values in states for value in values.values() if isinstance(value, Tensor)]
    is_alike = len(set(ranks.gather(len(state)))) == 1
    for tensor in parameters + state * is_alike:
        group = ranks.side if tensor.is_cpu else ranks.group
        dist.broadcast(tensor.as_strided((tensor.numel(),), (1,)), group=group, group_src=rank)
