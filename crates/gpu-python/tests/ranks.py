"""What each of two gloo ranks checks, under torchrun. A hang ends as gloo's timeout."""

import datetime

import pytest
import torch
import torch.distributed as dist
from models import Model, batch, losses
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from gpu_headroom.torch import RankError, TrainStep


def set_up(**options):
    model = DistributedDataParallel(Model(), **options)
    # Only a broadcast of the buffers puts this right.
    model.module.scale += dist.get_rank()
    return model, torch.optim.AdamW(model.parameters(), lr=0.05)


def one_rank_runs_out_in_forward_and_then_in_backward(rank):
    plain, optimizer = set_up(find_unused_parameters=True)
    for seed in range(4):
        losses(plain, *batch(seed * 2 + rank)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    for options in ({}, {"gradient_as_bucket_view": True}, {"static_graph": True}):
        model, optimizer = set_up(**options)
        step = TrainStep(model, losses, optimizer)
        for seed, room in enumerate([{}, {"forward": 6}, {"backward": 2}, {}]):
            model.module.room.update(room if rank == 1 else {})
            step(*batch(seed * 2 + rank))
        assert model.module.failures == (["forward", "backward", "backward"] if rank else [])
        assert_close(model.state_dict(), plain.state_dict())


def a_forward_with_no_backward_starts_no_collective_later(rank):
    model, optimizer = set_up(find_unused_parameters=True)
    model(batch(0)[0])
    model.module.room["backward"] = 999 if rank else 3
    TrainStep(model, losses, optimizer)(*batch(rank))


def a_parameter_that_one_rank_uses_is_averaged(rank):
    model, _ = set_up()
    TrainStep(model, lambda m, x, y: losses(m, x, y) + (m.unused.bias if rank else 0))(*batch(0))
    assert model.module.unused.bias.grad == pytest.approx(0.5)
    assert model.module.unused.weight.grad is None


def if_one_gives_up_all_raise_and_can_go_on(rank):
    model, optimizer = set_up()
    step = TrainStep(model, losses, optimizer, patience=0)
    model.module.room["backward"] = 0 if rank else 999
    with (
        pytest.raises(torch.OutOfMemoryError) if rank else pytest.raises(RankError, match="rank 1")
    ):
        step(*batch(rank, 2))
    assert_close(model.module.state_dict(), Model().state_dict())
    model.module.room["backward"] = 999
    step(*batch(rank))

    optimizer.register_step_pre_hook(lambda *_: None if rank else 1 / 0)
    with pytest.raises(RankError if rank else ZeroDivisionError):
        step(*batch(rank))


def collectives_in_the_retried_region_are_refused(rank):
    hooked, built_in, (wrapper, _) = set_up()[0], set_up()[0], set_up()
    hooked.register_comm_hook(None, allreduce_hook)
    built_in._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
    for model, loss_fn, message in [
        (hooked, losses, "communication hook"),
        (built_in, losses, "communication hook"),
        (nn.Sequential(nn.SyncBatchNorm(5)), losses, "SyncBatchNorm"),
        (FullyShardedDataParallel(Model(), device_id=torch.device("cpu")), losses, "FSDP"),
        (fully_shard(Model(), mesh=init_device_mesh("cpu", (2,))), losses, "FSDP"),
        (wrapper, lambda _, x, y: losses(wrapper, x, y), "the model that it is given"),
        (wrapper, lambda m, x, y: dist.all_reduce(y) or losses(m, x, y), "a collective ran"),
    ]:
        with pytest.raises(ValueError, match=message):
            TrainStep(model, loss_fn)(*batch(rank))


CHECKS = [
    one_rank_runs_out_in_forward_and_then_in_backward,
    a_forward_with_no_backward_starts_no_collective_later,
    a_parameter_that_one_rank_uses_is_averaged,
    if_one_gives_up_all_raise_and_can_go_on,
    collectives_in_the_retried_region_are_refused,
]

if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=180))
    for check in CHECKS:
        check(dist.get_rank())
    print(f"rank {dist.get_rank()} passed {len(CHECKS)} checks", flush=True)
    dist.barrier()
    dist.destroy_process_group()
