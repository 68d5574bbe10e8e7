"""A model with buffers that runs out of memory on demand."""

import pytest
import torch
from failures import OUT_OF_MEMORY
from torch import nn


@pytest.fixture
def quick_retries(monkeypatch):
    """Collecting garbage takes longer than these models' steps."""
    monkeypatch.setattr("gc.collect", lambda: 0)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last, self.unused = nn.Linear(5, 8), nn.Linear(8, 1), nn.Linear(1, 1)
        self.register_buffer("scale", torch.rand(8) + 0.5)
        self.register_buffer("samples_seen", torch.zeros(()))
        self.room = {"forward": 999, "backward": 999}
        self.failures = []
        self.double()

    def forward(self, x):
        self.samples_seen += len(x)
        hidden = self.first(x).tanh() * self.scale
        self.claim("forward", x)
        # By then the last layer has its gradient.
        hidden.register_hook(lambda _: self.claim("backward", x))
        return self.last(hidden).squeeze(1)

    def claim(self, phase, x):
        # A sample takes one unit, or as many as its first number says.
        if x[:, 0].clamp(min=1).sum() > self.room[phase]:
            self.failures.append(phase)
            raise torch.OutOfMemoryError(OUT_OF_MEMORY)


def losses(model, x, y):
    return (model(x) - y) ** 2


def batch(seed, size=13):
    generator = torch.Generator().manual_seed(seed)
    x = torch.rand(size, 5, generator=generator, dtype=torch.float64)
    return x, x.sum(1)


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def within(room, loss_fn):
    """The loss function, which now runs out by itself above so many rows."""

    def limited(model, first, *rest):
        if len(next(iter(first.values())) if isinstance(first, dict) else first) > room:
            raise torch.OutOfMemoryError(OUT_OF_MEMORY)
        return loss_fn(model, first, *rest)

    return limited
