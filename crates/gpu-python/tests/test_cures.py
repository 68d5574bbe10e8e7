"""A row that does not fit by itself is cured, with the result of the plain path."""

import peft
import pytest
import torch
import torch.nn.functional as F
from models import gradients, quick_retries  # noqa: F401
from torch import nn
from torch.testing import assert_close
from trainers import VOCABULARY, SavedLimit, language_model

from gpu_headroom.torch import TrainStep
from gpu_headroom.torch._cures import Cure, Cures
from gpu_headroom.torch._logits import Logits

pytestmark = pytest.mark.usefixtures("quick_retries")

WIDE = 2000


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(16, 64), nn.Linear(64, 16), norm

    def forward(self, x):
        hidden = F.dropout(F.gelu(self.up(self.norm(x.mT).mT)), 0.2)
        return x + self.down(hidden)


class Plain(nn.Module):
    """It has dropout, running statistics, and no head but its embedding."""

    def __init__(self, vocabulary=VOCABULARY, depth=8):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(vocabulary, 16)
        self.blocks = nn.Sequential(*(Block(nn.BatchNorm1d(16)) for _ in range(depth)))

    def forward(self, ids):
        return self.blocks(self.embedding(ids)) @ self.embedding.weight.T / 4


def plain_loss(model, ids):
    return F.cross_entropy(model(ids)[:, :-1].transpose(1, 2), ids[:, 1:], label_smoothing=0.1)


def own_loss(model, ids):
    return model(input_ids=ids, labels=ids).loss


def in_bfloat16(model, ids):
    with torch.autocast("cpu", torch.bfloat16):
        return own_loss(model, ids)


def row(length, rows=1):
    return torch.randint(1, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(0))


def kept_by(model, loss_fn, ids):
    meter = SavedLimit(float("inf"))
    with meter.applied():
        loss = loss_fn(model, ids)
    loss.backward()
    return loss.detach(), meter.most


def cure(make_model, loss_fn, share=0.4, rows=1, **tolerance):
    """Checks a step in `share` of what a row takes, against a plain one. Returns the step."""
    plain, model, ids = make_model(), make_model(), row(300, rows)
    torch.manual_seed(1)
    expected, kept = kept_by(plain, loss_fn, ids)
    after = torch.rand(1)
    torch.manual_seed(1)
    step, limit = TrainStep(model, loss_fn, patience=0), SavedLimit(share * kept / rows)
    with limit.applied():
        loss = step(ids)
    assert limit.failures and torch.rand(1) == after
    assert_close((loss, gradients(model)), (expected, gradients(plain)), **tolerance)
    assert_close(model.state_dict(), plain.state_dict())
    assert not any("forward" in vars(module) for module in model.modules())
    return step


def cure_used(step, caplog):
    step.report()
    return caplog.records[-1].message.partition("the hardest with ")[2].partition(".")[0]


def adapted():
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    return peft.get_peft_model(language_model(vocab_size=WIDE), config)


def frozen():
    model = language_model(num_hidden_layers=6)
    model.model.embed_tokens.requires_grad_(False)
    model.model.layers[0].requires_grad_(False)
    return model


MODELS = {
    "dropout": lambda: language_model(num_hidden_layers=6, attention_dropout=0.3),
    "tied weights": lambda: language_model(vocab_size=WIDE, tie_word_embeddings=True),
    "soft-capped": lambda: language_model(
        "gemma2", vocab_size=WIDE, head_dim=8, final_logit_softcapping=0.2
    ),
    "scaled": lambda: language_model("granite", vocab_size=WIDE, logits_scaling=4.0),
    "adapter": adapted,
    "frozen layers": frozen,
}


@pytest.mark.parametrize("name", MODELS)
def test_the_result_is_the_same_with(name):
    cure(MODELS[name], own_loss)


def test_the_result_is_the_same_under_autocast():
    cure(lambda: language_model(vocab_size=WIDE), in_bfloat16, share=0.1, atol=2e-3, rtol=0)


def test_rows_are_cured_one_at_a_time():
    assert cure(lambda: language_model(vocab_size=WIDE), own_loss, rows=3).size == 1


def test_a_plain_module_keeps_its_dropout_and_running_statistics(caplog):
    assert "loss in chunks" in cure_used(cure(lambda: Plain(WIDE), plain_loss, share=0.1), caplog)


def test_a_batch_that_cannot_be_split_is_cured_whole():
    def make():
        model = Plain()
        for block in model.blocks:
            block.forward = lambda x, b=block: x + b.down(F.gelu(b.up(b.norm(x.mT).mT)))
        return model

    plain, model, ids = make(), make(), row(100, rows=2)
    _, kept = kept_by(plain, plain_loss, ids)
    with SavedLimit(kept / 2).applied():
        TrainStep(model, plain_loss, patience=0)(ids)
    assert_close((gradients(model), model.state_dict()), (gradients(plain), plain.state_dict()))


def test_no_more_is_done_than_it_takes(caplog):
    deep = cure_used(cure(lambda: Plain(depth=16), plain_loss, share=0.8), caplog)
    assert 1 <= int(deep.split()[0]) <= 10
    wide = cure(lambda: language_model(vocab_size=WIDE, num_hidden_layers=1), own_loss, share=0.5)
    assert cure_used(wide, caplog) == "the loss in chunks"


def test_short_rows_after_a_long_one_run_plain():
    step, calls = cure(Plain, plain_loss), []
    block = step._model.blocks[0].up
    block.register_forward_pre_hook(lambda *_: calls.append(1))
    step(row(300))
    assert len(calls) == 2
    step(row(50))
    assert len(calls) == 3


def test_a_hook_that_collects_outputs_sees_each_once():
    def make():
        model = Plain()
        model.collected = []
        model.blocks[0].up.register_forward_hook(lambda *call: model.collected.append(call[2]))
        model.blocks[1].up.register_forward_hook(lambda *call: call[2] * 2)
        return model

    def loss_fn(model, ids):
        model.collected.clear()
        return plain_loss(model, ids) + sum(x.square().mean() for x in model.collected)

    assert len(cure(make, loss_fn, share=0.5)._model.collected) == 1


def test_a_cure_that_changes_the_result_is_left_out_and_the_numbers_are_given():
    model, generator = Plain(), torch.Generator()
    for block in model.blocks:
        block.up.register_forward_hook(lambda *c: c[2] * torch.rand(64, generator=generator))

    def loss_fn(model, ids):
        generator.manual_seed(0)
        return plain_loss(model, ids)

    step = TrainStep(model, loss_fn, torch.optim.Adam(model.parameters()), patience=0)
    with SavedLimit(1_000_000).applied(), pytest.raises(torch.OutOfMemoryError) as raised:
        step(row(300))
    note = raised.value.__notes__[-1]
    assert "Recomputing was left out (ValueError: the gradient of" in note
    weights = sum(p.nbytes for p in model.parameters()) / 1024
    assert f"weights          {weights:.1f} KiB" in note
    assert f"optimizer state  {2 * weights:.1f} KiB, not yet made" in note


def test_activations_kept_on_the_host_give_the_same_gradient():
    plain, model, limit = Plain(), Plain(), SavedLimit(0)
    torch.manual_seed(1)
    plain_loss(plain, row(20)).backward()
    torch.manual_seed(1)
    with limit.applied(), Cures(model).applied(Cure(blocks=4, offloads=True)):
        plain_loss(model, row(20)).backward()
    assert_close(gradients(model), gradients(plain))


@pytest.mark.parametrize(
    "use",
    [
        lambda z, y: z.log_softmax(-1).gather(-1, y[..., None]).mean(),
        lambda z, y: F.cross_entropy(z[y > 1], y[y > 1], torch.arange(7.0)),
        lambda z, y: F.nll_loss(F.log_softmax(z, dim=-1).reshape(-1, 7), y.flatten()),
        lambda z, y: (2 * torch.tanh(z / 2)).logsumexp(2).sum() + z.argmax(-1).sum(),
        lambda z, y: F.cross_entropy(z.permute(0, 2, 1), y, reduction="none", ignore_index=1)[0, 1],
        lambda z, y: z[:, -1].sum() + z[..., :3].sum() + z[1, 2, 3] + z[:, :, 1].sum(),
        lambda z, y: (z.softmax(1) * z).sum() + (y[..., None] - z).pow(2).sum(),
        lambda z, y: F.cross_entropy(z.flatten(0, 1), z.flatten(0, 1).detach().softmax(-1)),
    ],
)
def test_logits_in_chunks_act_like_the_real_ones(use):
    torch.manual_seed(0)
    head, hidden, y = nn.Linear(3, 7), torch.randn(2, 5, 3), torch.randint(7, (2, 5))
    results = [use(logits, y) for logits in (Logits(hidden, head, head), head(hidden))]
    assert_close(*((loss, torch.autograd.grad(loss, head.weight)) for loss in results))
