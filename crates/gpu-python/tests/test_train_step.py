import copy
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from failures import OUT_OF_MEMORY
from models import Model, batch, gradients, losses, quick_retries, within  # noqa: F401
from torch import nn
from torch.testing import assert_close

from gpu_headroom.torch import TrainStep

pytestmark = pytest.mark.usefixtures("quick_retries")


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("weights", [None, torch.arange(13.0, dtype=torch.float64)])
def test_slices_give_the_whole_batchs_gradients(phase, weights):
    x, y = batch(0)
    x[11, 0] = 4  # so that a pass fails after some slices have succeeded
    plain, model = Model(), Model()
    each = losses(plain, x, y)
    expected = each.mean() if weights is None else (each * weights).sum() / weights.sum()
    expected.backward()

    model.room[phase] = 6
    step = TrainStep(model, losses)
    assert_close(step(x, y, weights=weights), expected.detach())
    assert_close(gradients(model), gradients(plain))
    assert step.size <= 4 and model.failures and model.samples_seen == 13


def test_a_batch_that_fits_is_not_split():
    step = TrainStep(Model(), losses)
    for size in (13, 200):
        step(*batch(0, size))
        assert step.size == size


def test_later_steps_keep_the_size_and_regain_memory():
    model = Model()
    step = TrainStep(model, losses)
    model.room["forward"] = 4
    for _ in range(20):
        step(*batch(0))
    assert step.size <= 4 and len(model.failures) <= 6
    model.room["forward"] = 999
    assert any(step(*batch(0)) and step.size == 13 for _ in range(200))


def test_one_long_batch_does_not_shrink_the_short_ones_after_it():
    def loss_fn(model, x):
        if x.shape[0] * x.shape[1] > 4096:
            raise torch.OutOfMemoryError(OUT_OF_MEMORY)
        return model(x).mean((1, 2))

    step, sizes = TrainStep(nn.Linear(4, 1), loss_fn), []
    for length in [32, 2048, 32, 32, 2048, 32]:
        step(torch.rand(64, length, 4))
        sizes.append(step.size)
    assert [size for size in sizes if size > 2] == [64] * 4


def test_a_size_that_fits_but_thrashes_is_left(monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr("gpu_headroom.torch._stepper.time", clock)

    def loss_fn(model, x):
        clock.now += (0.004 + 0.0002 * len(x)) * (6 if len(x) > 40 else 1)
        return model(x)[:, 0]

    step, sizes = TrainStep(nn.Linear(4, 1), within(64, loss_fn)), []
    for _ in range(30):
        step(torch.rand(128, 4))
        sizes.append(step.size)
    assert max(sizes) > 40 and max(sizes[20:]) <= 40


def test_slices_are_even():
    model, seen = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), []

    def loss_fn(model, x):
        seen.append(len(x))
        return model(x).square().mean(1)

    TrainStep(model, loss_fn, allow_batch_norm=True, max_size=16)(torch.randn(33, 4))
    assert seen[-3:] == [11, 11, 11]


def test_gradients_add_to_earlier_ones():
    plain, model = Model(), Model()
    step = TrainStep(model, losses)
    for seed, room in enumerate([999, 2]):
        model.room["backward"] = room
        step(*batch(seed))
        losses(plain, *batch(seed)).mean().backward()
    assert_close(gradients(model), gradients(plain))


@pytest.mark.parametrize("draws", [lambda rows: np.random.rand(), np.random.rand])
def test_a_restart_draws_the_same_random_numbers(draws):
    def noisy(model, x, y):
        noise = torch.as_tensor(draws(len(x))) + torch.randn_like(y)
        return losses(model, F.dropout(x, 0.1) / 2, y + noise)

    def run(room, max_size):
        model = Model()
        random.seed(0), np.random.seed(0)
        model.room["backward"] = room
        step = TrainStep(model, within(12, noisy), max_size=max_size)
        step(*batch(0))
        return gradients(model), step.size

    got, size = run(room=3, max_size=None)
    assert_close(got, run(room=999, max_size=size)[0])


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_a_step_that_gives_up_leaves_the_model_as_it_was(error):
    def interrupted(model, x, y):
        if error is KeyboardInterrupt and x[:, 0].max() > 1:
            raise KeyboardInterrupt
        return losses(model, x, y)

    model, (x, y) = Model(), batch(0)
    losses(model, x, y).mean().backward()
    before = {k: v.clone() for k, v in model.state_dict().items()}
    earlier = {k: v.clone() for k, v in gradients(model).items()}
    x[7, 0] = 5000
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    with pytest.raises(error):
        TrainStep(model, interrupted, optimizer, max_size=4, patience=0)(x, y)
    assert_close(model.state_dict(), before)
    assert_close(gradients(model), earlier)


def test_a_failed_optimizer_is_not_retried_and_leaves_no_gradients():
    calls = []

    def fail(*_):
        calls.append(1)
        raise torch.OutOfMemoryError(OUT_OF_MEMORY)

    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    optimizer.register_step_pre_hook(fail)
    with pytest.raises(torch.OutOfMemoryError) as raised:
        TrainStep(model, losses, optimizer)(*batch(0))
    assert calls == [1] and not gradients(model)
    numbers, state = raised.value.__notes__
    assert "gradients        472 B" in numbers and "The weights are as they were" in state


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda x: x, lambda column: column),
        (torch.Tensor.numpy, torch.as_tensor),
        (list, lambda column: column),
        (lambda x: [{"deep": [row]} for row in x], lambda column: [r["deep"][0] for r in column]),
        (lambda x: {"a": {"b": x.numpy()}}, lambda column: torch.as_tensor(column["a"]["b"])),
    ],
)
def test_a_retry_sees_the_columns_as_they_were(wrap, unwrap):
    def in_place(model, column, y):
        return losses(model, torch.stack([row.mul_(0.5) for row in unwrap(column)]), y)

    plain, model, (x, y) = Model(), Model(), batch(0)
    losses(plain, x * 0.5, y).mean().backward()
    model.room["forward"] = 4
    TrainStep(model, in_place)(wrap(x), y)
    assert_close(gradients(model), gradients(plain))


def tokens():
    torch.manual_seed(0)
    x, y = torch.randn(12, 6, 4, dtype=torch.float64), torch.randint(1, 4, (12, 6))
    mask = torch.arange(6) < torch.tensor([6, 1, 0, 0, 0, 0, 5, 6, 2, 3, 1, 4])[:, None]
    return nn.Linear(4, 4).double(), {"x": x, "y": y * mask, "mask": mask.double()}


def by_token(model, b, **options):
    return F.cross_entropy(model(b["x"]).transpose(1, 2), b["y"], **options)


def masked_sum(model, b):
    return (by_token(model, b, reduction="none") * b["mask"]).sum()


SCALAR_LOSSES = {
    "mean over rows": lambda m, b: by_token(m, b),
    "mean over tokens": lambda m, b: by_token(m, b, ignore_index=0, label_smoothing=0.1),
    "by class": lambda m, b: by_token(m, b, weight=torch.arange(4.0).double()),
    "by a mask": lambda m, b: masked_sum(m, b) / b["mask"].sum(),
    "by len": lambda m, b: masked_sum(m, b) / len(b["x"]),
    "by a given count": lambda m, b: masked_sum(m, b) / b["num_items_in_batch"],
    "two means": lambda m, b: by_token(m, b, ignore_index=0) + 0.3 * m(b["x"]).square().mean(),
    "a root": lambda m, b: m(b["x"]).square().mean().sqrt(),
    "a penalty": lambda m, b: by_token(m, b).add_(m.weight.square().sum()),
}


@pytest.mark.parametrize("name", SCALAR_LOSSES)
def test_a_scalar_loss_is_weighed_by_what_it_counts(name):
    model, columns = tokens()
    columns |= {"num_items_in_batch": torch.tensor(50), "use_cache": False}
    plain = copy.deepcopy(model)
    expected = SCALAR_LOSSES[name](plain, columns)
    expected.backward()
    step = TrainStep(model, within(3, SCALAR_LOSSES[name]))
    for _ in range(2):
        model.zero_grad()
        assert_close(step(columns), expected.detach())
        assert_close(gradients(model), gradients(plain))


def test_what_is_returned_beside_the_loss_is_the_whole_batchs():
    def loss_fn(model, x, y):
        each = losses(model, x, y)
        return each, {
            "worst": each.max(),
            "root": each.mean().sqrt().item(),
            "each": each,
            "one": 1,
        }

    each, metrics = loss_fn(Model(), *batch(0))
    assert_close(TrainStep(Model(), within(4, loss_fn))(*batch(0)), (each.mean(), metrics))


@pytest.mark.parametrize("room", [12, 3])
def test_a_row_of_no_weight_may_have_no_loss(room):
    def own_mean(model, b):
        return (by_token(model, b, reduction="none") * b["mask"]).sum(1) / b["mask"].sum(1)

    model, columns = tokens()
    plain = copy.deepcopy(model)
    expected = masked_sum(plain, columns) / columns["mask"].sum()
    expected.backward()
    loss = TrainStep(model, within(room, own_mean))(columns, weights=columns["mask"].sum(1))
    assert_close((loss, gradients(model)), (expected.detach(), gradients(plain)))


def test_a_forward_pass_may_take_derivatives():
    def force_matching(model, x, y):
        (force,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        return (force.sum(1) - y) ** 2

    plain, model = Model(), Model()
    force_matching(plain, *batch(0)).mean().backward()
    TrainStep(model, within(4, force_matching))(*batch(0))
    assert_close(gradients(model), gradients(plain))


def test_it_can_be_copied_and_given_a_size():
    step = TrainStep(Model(), losses)
    step(*batch(0))
    twin = copy.deepcopy(step)
    twin.size = 2
    twin(*batch(0))
    assert (step.size, twin.size) == (13, 2)


def test_it_says_once_what_it_learned(caplog):
    step = TrainStep(Model(), within(7, losses))
    step(*batch(0))
    step.report()
    step.report()
    assert caplog.text.count(f"pass max_size={step.size}") == 1


X, Y = batch(0)


@pytest.mark.parametrize(
    ("loss_fn", "columns", "weights", "message"),
    [
        (lambda *given: losses(*given)[:, None], (X, Y), None, "one loss a sample"),
        (losses, (X[:0], Y[:0]), None, "no rows"),
        (losses, (X.clone().requires_grad_(), Y), None, "requires grad"),
        (losses, (X, Y), [1.0], "weights must have the shape"),
        (losses, (X, Y), [0.0] * 13, "sum above 0"),
    ],
)
def test_a_mistake_is_named(loss_fn, columns, weights, message):
    with pytest.raises(ValueError, match=message):
        TrainStep(Model(), loss_fn)(*columns, weights=weights)
