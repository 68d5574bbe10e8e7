"""Losses whose rows affect each other get the whole batch's gradient, or a refusal."""

import copy

import pytest
import torch
import torch.nn.functional as F
from failures import OUT_OF_MEMORY
from models import gradients, quick_retries, within  # noqa: F401
from torch import nn
from torch.testing import assert_close

from gpu_headroom.torch import TrainStep

pytestmark = pytest.mark.usefixtures("quick_retries")


class Tower(nn.Sequential):
    def __init__(self, room, dropout=0.0):
        super().__init__(nn.Linear(8, 8), nn.Dropout(dropout), nn.Tanh(), nn.Linear(8, 8))
        self.room = room
        self.register_buffer("rows_seen", torch.zeros(()))

    def forward(self, x):
        self.rows_seen += len(x)
        if len(x) > self.room:
            raise torch.OutOfMemoryError(OUT_OF_MEMORY)
        return super().forward(x)


class Pair(nn.Module):
    """Its own forward compares the rows, as CLIP's does."""

    def __init__(self, room):
        super().__init__()
        torch.manual_seed(0)
        self.left, self.right = Tower(room), Tower(room)
        self.temperature = nn.Parameter(torch.tensor(0.5))

    def forward(self, a, b):
        return self.left(a) @ self.right(b).T * self.temperature.exp()


def negatives(scores):
    return F.cross_entropy(scores, torch.arange(len(scores)), reduction="none")


def standardised(x):
    return (x - x.mean(0)) / (x.var(0, unbiased=False) + 0.1).sqrt()


LOSSES = {
    "in-batch negatives": lambda m, a, b: negatives(m.left(a) @ m.left(b).T),
    "inside the model": lambda m, a, b: negatives(m(a, b)).mean(),
    "statistics": lambda m, a, b: (standardised(m.left(a)) - b).square().mean(1),
    "halves that pair up": lambda m, a, b: torch.sub(*m.left(a).sum(1).chunk(2)).sigmoid().mean(),
    "the hardest rows": lambda m, a, b: m.left(a).square().sum(1).topk(min(6, len(a)))[0].mean(),
    "a variance": lambda m, a, b: m.left(a).var(),
}
A, B = torch.randn(2, 12, 8, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("room", [5, 2])
@pytest.mark.parametrize("name", LOSSES)
def test_the_gradient_is_the_whole_batchs(name, room):
    plain, model = Pair(99), Pair(room)
    expected = LOSSES[name](plain, A, B).mean()
    expected.backward()
    assert_close(TrainStep(model, LOSSES[name])(A, B), expected.detach())
    assert_close(gradients(model), gradients(plain))
    assert_close(model.state_dict(), plain.state_dict())


def test_negatives_are_noticed_when_only_one_row_fits():
    plain, model = Pair(99), Pair(1)
    negatives(plain(A, B)).mean().backward()
    TrainStep(model, LOSSES["inside the model"])(A, B)
    assert_close(gradients(model), gradients(plain))


def test_the_second_run_of_a_slice_drops_out_what_the_first_did():
    def loss(embed, a, b):
        return negatives(embed(a) @ embed(b).T)

    model = Tower(4, dropout=0.5)
    plain = copy.deepcopy(model)
    torch.manual_seed(0)
    TrainStep(model, loss, max_size=4)(A, B)
    torch.manual_seed(0)
    loss(lambda x: torch.cat([plain(part) for part in x.split(4)]), A, B).mean().backward()
    assert_close(gradients(model), gradients(plain))


@pytest.mark.parametrize("room", [4, 1])
def test_a_loss_that_does_not_fit_whole_is_refused(room):
    model = Pair(99)
    with pytest.raises(ValueError, match=r"cannot be split.*in-batch negatives"):
        TrainStep(model, within(room, LOSSES["in-batch negatives"]), patience=0)(A, B)
    assert not gradients(model)


def test_rows_that_stand_apart_may_run_one_at_a_time():
    def loss(model, a, b):
        return F.mse_loss(model.left(a), b)

    plain, model = Pair(99), Pair(99)
    loss(plain, A, B).backward()
    TrainStep(model, within(1, loss))(A, B)
    assert_close(gradients(model), gradients(plain))


def test_batch_norm_is_not_split_unless_that_is_allowed():
    model, x = nn.Sequential(nn.BatchNorm1d(5)), torch.rand(8, 5)
    loss_fn = within(4, lambda model, x: model(x).square().sum(1))
    with pytest.raises(ValueError, match=r"BatchNorm '0'.*allow_batch_norm"):
        TrainStep(model, loss_fn, patience=0)(x)
    TrainStep(model, loss_fn, allow_batch_norm=True, max_size=4)(x)
    assert model[0].num_batches_tracked == 2
    assert_close(model[0].running_mean, 0.09 * x[:4].mean(0) + 0.1 * x[4:].mean(0))
    TrainStep(model, loss_fn)(x[:4])
    TrainStep(model.eval(), loss_fn)(x)
