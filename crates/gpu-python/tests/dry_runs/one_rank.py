"""Checks of one rank among four. The refusals come last, as they spoil the answer."""

import os

import torch
import torch.distributed as dist
from checking import measured, near, run
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

WEIGHTS = 8 * 2048 * 2048 * 4

dist.init_process_group("nccl", device_id=torch.device("cuda", int(os.environ["LOCAL_RANK"])))
torch.cuda.set_device(0)


def kept_by_training(wrap):
    with measured() as use:
        model = wrap(nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(8))))
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        for _ in range(2):
            optimizer.zero_grad()
            loss = model(torch.randn(4, 2048, device="cuda")).sum()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        dist.all_reduce(loss.detach())
        dist.barrier()
    assert all(parameter.is_cuda for parameter in model.parameters())
    return use


def check_ddp_keeps_buckets_beside_the_gradients():
    assert dist.get_world_size() == 4
    near(kept_by_training(lambda m: DistributedDataParallel(m.cuda(), [0])).kept, 5 * WEIGHTS)


def check_ddp_can_keep_the_gradients_in_its_buckets():
    def wrap(model):
        return DistributedDataParallel(model.cuda(), [0], gradient_as_bucket_view=True)

    near(kept_by_training(wrap).kept, 4 * WEIGHTS)


def check_fsdp2_keeps_a_quarter():
    def wrap(model):
        for module in (*model, model):
            fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        return model

    use = kept_by_training(wrap)
    near(use.kept, 4 * WEIGHTS // 4)
    assert use.kept < use.peak < 2 * WEIGHTS


def refusal(work):
    try:
        work()
    except BaseException as error:
        assert type(error).__name__ == "Refused", repr(error)
        return str(error)
    raise AssertionError("it was not refused")


def check_compiling_is_refused():
    compiled = torch.compile(lambda x: x + 1)
    assert "torch.compile" in refusal(lambda: compiled(torch.ones(1, device="cuda")))
    assert "torch.compile" in refusal(lambda: torch.compile(nn.Linear(1, 1)))


def check_recurrent_layers_are_refused():
    assert "LSTM" in refusal(lambda: nn.LSTM(4, 4).cuda()(torch.ones(1, 1, 4, device="cuda")))


def check_a_second_card_and_graphs_are_refused():
    assert "cuda:1" in refusal(lambda: torch.ones(1).to("cuda:1"))
    assert "CUDA graphs" in refusal(torch.cuda.CUDAGraph)


def check_allocator_options_that_are_not_modelled_are_refused():
    option = "roundup_power2_divisions:4"
    assert option in refusal(lambda: torch._C._accelerator_setAllocatorSettings(option))


run(globals())
