import random

import numpy as np
import pytest
import torch
from failures import OUT_OF_MEMORY
from models import Model, batch, gradients, losses
from torch import nn
from torch.testing import assert_close

from gpu_headroom.torch import TrainStep


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("weights", [None, torch.arange(13.0, dtype=torch.float64)])
def test_micro_batches_give_the_whole_batchs_gradients(phase, weights):
    x, y = batch(0)
    x[11, 0] = 3  # so that a pass fails after some micro-batches have succeeded
    plain, model = Model(), Model()
    each = losses(plain, x, y)
    expected = each.mean() if weights is None else (each * weights).sum() / weights.sum()
    expected.backward()

    model.room[phase] = 6
    step = TrainStep(model, losses)
    assert_close(step(x, y, weights=weights), expected.detach())
    assert_close(gradients(model), gradients(plain))
    assert (step.size, len(model.failures), model.samples_seen) == (3, 2, 13)


def test_a_batch_that_fits_is_not_split():
    step = TrainStep(Model(), losses)
    for size in (13, 200):
        step(*batch(0, size))
        assert step.size == size


def test_later_steps_keep_the_size_and_regain_memory():
    model = Model()
    step = TrainStep(model, losses)
    model.room["forward"] = 4
    for _ in range(10):
        step(*batch(0))
    assert (step.size, len(model.failures)) == (3, 2)
    model.room["forward"] = 999
    for _ in range(20):
        step(*batch(0))
    assert step.size == 13


def test_gradients_add_to_earlier_ones():
    plain, model = Model(), Model()
    step = TrainStep(model, losses)
    for seed, room in enumerate([999, 2]):
        model.room["backward"] = room
        step(*batch(seed))
        losses(plain, *batch(seed)).mean().backward()
    assert_close(gradients(model), gradients(plain))


def test_a_restart_draws_the_same_random_numbers():
    def noisy(model, x, y):
        return losses(
            model, nn.functional.dropout(x, 0.1) / 2, y + random.random() + np.random.rand()
        )

    def run(room, max_size):
        model = Model()
        random.seed(0), np.random.seed(0)
        model.room["backward"] = room
        TrainStep(model, noisy, max_size=max_size)(*batch(0))
        return gradients(model)

    assert_close(run(room=3, max_size=None), run(room=999, max_size=3))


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


def test_the_optimizer_is_never_retried():
    calls = []

    def fail(*_):
        calls.append(1)
        raise torch.OutOfMemoryError(OUT_OF_MEMORY)

    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    optimizer.register_step_post_hook(fail)
    with pytest.raises(torch.OutOfMemoryError):
        TrainStep(model, losses, optimizer)(*batch(0))
    assert calls == [1]


def test_columns_may_be_dicts_lists_and_arrays_and_are_not_spoilt():
    x, y = batch(0)

    def in_place(model, features, names):
        assert names == features["row"].tolist()
        return losses(model, features["x"].mul_(0.5), features["y"])

    plain, model = Model(), Model()
    losses(plain, x * 0.5, y).mean().backward()
    model.room["forward"] = 4
    TrainStep(model, in_place)({"x": x, "y": y, "row": np.arange(13)}, list(range(13)))
    assert_close(gradients(model), gradients(plain))


def test_batch_norm_is_refused_in_training_mode_unless_allowed():
    model, x = nn.Sequential(nn.BatchNorm1d(5)), torch.rand(8, 5)

    def fails_above_four(model, x):
        each = model(x).square().sum(1)
        if len(x) > 4:
            raise torch.OutOfMemoryError(OUT_OF_MEMORY)
        return each

    with pytest.raises(ValueError, match=r"BatchNorm '0'.*allow_batch_norm"):
        TrainStep(model, fails_above_four)(x)
    TrainStep(model, fails_above_four, allow_batch_norm=True)(x)
    assert model[0].num_batches_tracked == 2
    assert_close(model[0].running_mean, 0.09 * x[:4].mean(0) + 0.1 * x[4:].mean(0))
    TrainStep(model.eval(), fails_above_four)(x)


X, Y = batch(0)


@pytest.mark.parametrize(
    ("loss_fn", "columns", "weights", "message"),
    [
        (lambda *given: losses(*given).mean(), (X, Y), None, "one loss a sample"),
        (losses, (X, Y[:5]), None, r"one number of rows, not \[5, 13\]"),
        (losses, (X[:0], Y[:0]), None, "one number of rows"),
        (losses, (X.clone().requires_grad_(), Y), None, "requires grad"),
        (losses, (X, Y), [1.0], "weights must have the shape"),
        (losses, (X, Y), [0.0] * 13, "sum above 0"),
    ],
)
def test_a_mistake_is_named(loss_fn, columns, weights, message):
    with pytest.raises(ValueError, match=message):
        TrainStep(Model(), loss_fn)(*columns, weights=weights)
