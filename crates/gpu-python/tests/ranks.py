"""What each of two gloo ranks checks, under torchrun. A hang ends as gloo's timeout."""

import datetime
import gc
import sys

import lightning
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import trainers
from failures import OUT_OF_MEMORY
from models import Model, batch, gradients, losses
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from trainers import Limit, SavedLimit, collate, language_model, texts

from gpu_headroom.torch import RankError, TrainStep, attach


def set_up(**options):
    model = DistributedDataParallel(Model(), **options)
    # Only a broadcast of the buffers puts this right.
    model.module.scale += dist.get_rank()
    return model, torch.optim.AdamW(model.parameters(), lr=0.05)


def run_out(*_):
    raise torch.OutOfMemoryError(OUT_OF_MEMORY)


def one_rank_runs_out_in_forward_and_then_in_backward(rank):
    plain, optimizer = set_up(find_unused_parameters=True)
    for seed in range(4):
        losses(plain, *batch(seed * 2 + rank)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    for options in ({}, {"gradient_as_bucket_view": True}, {"static_graph": True}):
        model, optimizer = set_up(bucket_cap_mb=1e-5, **options)
        step = TrainStep(model, losses, optimizer)
        for seed, room in enumerate([{}, {"forward": 6}, {"backward": 1}, {}]):
            model.module.room.update(room if rank == 1 else {})
            step(*batch(seed * 2 + rank))
        assert set(model.module.failures) == ({"forward", "backward"} if rank else set())
        assert_close(model.state_dict(), plain.state_dict())


def gradients_are_sent_while_backward_goes_on(rank):
    model, _ = set_up(bucket_cap_mb=1e-5)
    step, sent = TrainStep(model, losses, max_size=5), []
    step(*batch(rank))
    count = model.process_group._get_sequence_number_for_group
    model.module.last.weight.register_hook(lambda _: sent.append(count()))
    model.module.first.weight.register_hook(lambda _: sent.append(count()))
    step(*batch(rank))
    assert len(set(sent[:-2])) == 1 and sent[-1] > sent[-2]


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


def weights_count_across_ranks_with_any_number_of_rows(rank):
    x, y = batch(0, 14)
    weights, plain, model = torch.arange(1.0, 15), Model(), DistributedDataParallel(Model())
    (losses(plain, x, y) @ weights.double() / weights.sum()).backward()
    ours = slice(0, 13) if rank else slice(13, 14)
    model.module.room["backward"] = 4
    TrainStep(model, losses)(x[ours], y[ours], weights=weights[ours])
    assert_close(gradients(model.module), gradients(plain))


def a_transposed_gradient_is_sent_flat(rank):
    layer, contiguous = nn.Linear(5, 3, bias=False), []
    layer.weight = nn.Parameter(torch.ones(5, 3).T)
    model = DistributedDataParallel(layer)
    group = model.process_group
    group.register_pre_hook(
        1, lambda op: contiguous.extend(t.is_contiguous() for t in op.input_tensors)
    )
    TrainStep(model, lambda m, x: m(x).sum(1))(torch.arange(5.0)[None] * (1 + 2 * rank))
    group.unregister_pre_hook(1)
    assert contiguous and all(contiguous)
    assert_close(layer.weight.grad, torch.arange(5.0).expand(3, 5) * 2)


def a_module_is_averaged_though_its_wrapper_was_not_given(rank):
    plain, model = Model(), DistributedDataParallel(Model())
    (losses(plain, *batch(0)).mean() / 2 + losses(plain, *batch(1)).mean() / 2).backward()
    TrainStep(model.module, losses)(*batch(rank))
    assert_close(gradients(model.module), gradients(plain))


def negatives_may_come_from_other_ranks(rank):
    def loss_fn(model, x, y):
        ours = model(x)
        theirs = [torch.empty_like(ours), torch.empty_like(ours)]
        dist.all_gather(theirs, ours.detach())
        return F.cross_entropy(ours[:, None] * torch.cat(theirs), torch.arange(len(x)) + rank)

    plain, model = DistributedDataParallel(Model(), find_unused_parameters=True), set_up()[0]
    loss_fn(plain, *batch(rank)).backward()
    model.module.room["backward"] = 4 if rank else 999
    TrainStep(model, loss_fn)(*batch(rank))
    assert_close(gradients(model), gradients(plain))


def if_one_gives_up_all_raise_with_its_cause_and_can_go_on(rank):
    model, optimizer = set_up()
    step = TrainStep(model, losses, optimizer, patience=0)
    model.module.room["backward"] = 0 if rank else 999
    kind = torch.OutOfMemoryError if rank else RankError
    with pytest.raises(kind, match="out of memory" if rank else "rank 1.*out of memory"):
        step(*batch(rank, 2))
    assert_close(model.module.state_dict(), Model().state_dict())
    model.module.room["backward"] = 999
    step(*batch(rank))
    with pytest.raises(ValueError if rank else RankError, match="weights must have the shape"):
        step(*batch(rank), weights=[1.0] * (13 - rank))


def an_optimizer_that_fails_on_one_rank_moves_none(rank):
    class FailsInside(torch.optim.Adam):
        def _init_group(self, *arguments):
            return run_out() if rank else super()._init_group(*arguments)

    model, before = set_up()
    before.register_step_pre_hook(run_out if rank else lambda *_: None)
    for optimizer in (before, FailsInside(model.parameters())):
        with pytest.raises(torch.OutOfMemoryError if rank else RankError):
            TrainStep(model, losses, optimizer)(*batch(rank))
        assert_close(dict(model.module.named_parameters()), dict(Model().named_parameters()))
        assert not optimizer.state and not gradients(model)


def an_optimizer_may_be_sharded(rank):
    (plain, _), (model, _) = set_up(), set_up()
    TrainStep(plain, losses, torch.optim.SGD(plain.parameters(), lr=0.1))(*batch(rank))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
    TrainStep(model, losses, optimizer)(*batch(rank))
    assert_close(model.state_dict(), plain.state_dict())


def what_is_untested_is_refused(rank):
    hooked, built_in = set_up()[0], set_up()[0]
    hooked.register_comm_hook(None, allreduce_hook)
    built_in._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
    hybrid = init_device_mesh("cpu", (1, 2), mesh_dim_names=("replicate", "shard"))
    for model, message in [
        (hooked, "communication hook"),
        (built_in, "communication hook"),
        (nn.Sequential(nn.SyncBatchNorm(5)), "SyncBatchNorm"),
        (FullyShardedDataParallel(Model(), device_id=torch.device("cpu")), "FSDP1"),
        (fully_shard(Model(), mesh=hybrid), "hybrid sharding"),
    ]:
        with pytest.raises(ValueError, match=message):
            TrainStep(model, losses)(*batch(rank))


def limit_one_rank(model, rank):
    return Limit(model.model.layers[0], 90 if rank else 9999)


def assert_few_failures_in_both_passes(limit, rank):
    assert set(limit.failures) == ({"forward", "backward"} if rank else set())
    assert len(limit.failures) <= 12, limit.failures


def train_sharded(rank, loss_fn, batches, prepare=None):
    """With `prepare` it is `TrainStep` that trains, and what `prepare` made is returned too."""
    model, mesh = language_model(), init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    step, prepared = TrainStep(model, loss_fn, optimizer), prepare and prepare(model)
    for rows in batches:
        if prepare:
            with getattr(prepared, "applied", torch.enable_grad)():
                step(rows)
        else:
            loss_fn(model, rows).backward()
            optimizer.step()
            optimizer.zero_grad()
    with torch.no_grad():
        loss = own_loss(model, collate(texts(2, seed=9)))
    return ({k: v.full_tensor() for k, v in model.state_dict().items()}, loss), prepared


def own_loss(model, rows):
    return model(**rows).loss


def fsdp2_recovers_from_the_first_step_on(rank):
    batches = [collate(texts(8, seed=2 * step + rank)) for step in range(24)]
    assert batches[0]["input_ids"].numel() > 90
    got, limit = train_sharded(rank, own_loss, batches, lambda model: limit_one_rank(model, rank))
    trainers.assert_same_run(got, train_sharded(rank, own_loss, batches)[0])
    assert_few_failures_in_both_passes(limit, rank)


def fsdp2_with_negatives_in_the_batch(rank):
    def loss_fn(model, rows):
        embeddings = model(rows["input_ids"]).logits[:, 2]
        return (embeddings @ embeddings.T).logsumexp(1).mean()

    batches = [collate(texts(8, seed=2 * step + rank)) for step in range(2)]
    got, limit = train_sharded(rank, loss_fn, batches, lambda model: limit_one_rank(model, rank))
    trainers.assert_same_run(got, train_sharded(rank, loss_fn, batches)[0])
    assert bool(limit.failures) == bool(rank)


def one_long_row(rank):
    rows = texts(8, seed=rank, longest=8)
    if rank:
        rows[3] = {name: list(range(1, 96)) * 3 for name in ("input_ids", "labels")}
    return rows


def fsdp2_cures_a_long_row_on_one_rank(rank):
    batches = [collate(one_long_row(rank)[start : start + 2]) for start in (2, 4)]
    got, limit = train_sharded(rank, own_loss, batches, lambda _: SavedLimit(200_000))
    trainers.assert_same_run(got, train_sharded(rank, own_loss, batches)[0])
    assert bool(limit.failures) == bool(rank)


def hugging_face_with_accumulation(rank):
    def run(prepare, rows, **options):
        model = language_model()
        trainer = trainers.hugging_face(model, rows, ddp_backend="gloo", **options)
        prepared = prepare(trainer)
        with getattr(prepared, "applied", torch.enable_grad)():
            return trainers.train_and_evaluate(trainer), prepared

    options = {"rows": texts(384), "gradient_accumulation_steps": 2, "ddp_bucket_cap_mb": 0}
    expected, _ = run(lambda _: None, **options)
    assert_close(run(attach, **options)[0], expected, atol=0, rtol=0)
    got, limit = run(lambda trainer: limit_one_rank(attach(trainer).model, rank), **options)
    trainers.assert_same_run(got, expected)
    assert_few_failures_in_both_passes(limit, rank)

    options = {"rows": one_long_row(1), "per_device_train_batch_size": 1}
    got, limit = run(lambda trainer: attach(trainer) and SavedLimit(200_000), **options)
    trainers.assert_same_run(got, run(lambda _: None, **options)[0])
    assert sum(dist_gather(limit.failures)) > 0


def dist_gather(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    return values


def trl_gathers_its_metrics(rank):
    def run(attached):
        trainer = trainers.in_trl("SFT", ddp_backend="gloo", per_device_train_batch_size=4)
        limit = Limit(trainer.model.model.layers[0], 30 if rank and attached else 9999)
        return trainers.train_and_evaluate(attach(trainer) if attached else trainer), limit

    got, limit = run(True)
    trainers.assert_same_run(got, run(False)[0])
    assert bool(limit.failures) == bool(rank)


def lightning_with_clipping(rank):
    def run(model, attached):
        strategy = lightning.pytorch.strategies.DDPStrategy(bucket_cap_mb=1e-3)
        return trainers.fit(model, texts(384), attached, devices=2, strategy=strategy)

    model, expected = language_model(), run(language_model(), False)
    limit = limit_one_rank(model, rank)
    trainers.assert_same_run(run(model, True), expected)
    assert_few_failures_in_both_passes(limit, rank)


CHECKS = [
    one_rank_runs_out_in_forward_and_then_in_backward,
    gradients_are_sent_while_backward_goes_on,
    a_forward_with_no_backward_starts_no_collective_later,
    a_parameter_that_one_rank_uses_is_averaged,
    weights_count_across_ranks_with_any_number_of_rows,
    a_transposed_gradient_is_sent_flat,
    a_module_is_averaged_though_its_wrapper_was_not_given,
    negatives_may_come_from_other_ranks,
    if_one_gives_up_all_raise_with_its_cause_and_can_go_on,
    an_optimizer_that_fails_on_one_rank_moves_none,
    an_optimizer_may_be_sharded,
    what_is_untested_is_refused,
    fsdp2_recovers_from_the_first_step_on,
    fsdp2_with_negatives_in_the_batch,
    fsdp2_cures_a_long_row_on_one_rank,
    hugging_face_with_accumulation,
    trl_gathers_its_metrics,
    lightning_with_clipping,
]

if __name__ == "__main__":
    gc.freeze()  # So that collecting garbage after a failure is quick.
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=180))
    for check in CHECKS:
        if any(word in check.__name__ for word in sys.argv[1:] or [""]):
            print(f"rank {dist.get_rank()}: {check.__name__}", flush=True)
            check(dist.get_rank())
    print(f"rank {dist.get_rank()} passed", flush=True)
    dist.barrier()
    dist.destroy_process_group()
