"""`attach` under real trainers in one process, against the same run with no limit."""

import re
from pathlib import Path

import lightning
import peft
import pytest
import sentence_transformers as st
import torch
import torch.nn.functional as F
import torchmetrics
import transformers
from failures import OUT_OF_MEMORY
from models import quick_retries  # noqa: F401
from torch.testing import assert_close
from trainers import (
    VOCABULARY,
    Limit,
    Module,
    arguments,
    assert_same_run,
    fit,
    hugging_face,
    in_trl,
    language_model,
    lightning_trainer,
    loader,
    table,
    texts,
    tokenizer,
    train_and_evaluate,
)

from gpu_headroom.torch import attach

pytestmark = pytest.mark.usefixtures("quick_retries")


def first_layer(model):
    return next(
        m for m in model.modules() if isinstance(m, transformers.GradientCheckpointingLayer)
    )


def compare(make_trainer, tokens=90):
    expected = train_and_evaluate(make_trainer())
    trainer = attach(make_trainer())
    limit = Limit(first_layer(trainer.model), tokens)
    assert_same_run(train_and_evaluate(trainer), expected)
    assert {"forward", "backward"} <= set(limit.failures)
    return limit


def test_hugging_face_with_accumulation(caplog):
    limit = compare(
        lambda: hugging_face(language_model(), texts(192), gradient_accumulation_steps=3)
    )
    assert len(limit.failures) <= 12
    reports = [r.message for r in caplog.records if "training ran out of memory" in r.message]
    assert len(reports) == 1
    assert "in 24 batches" in reports[0] and "per_device_train_batch_size=" in reports[0]


class OwnLoss(transformers.Trainer):
    """A mean that is weighted by class, and so over no count that the batch shows."""

    loss_is_scaled_for_ga = False

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels, outputs = inputs.pop("labels"), model(**inputs)
        weight = torch.linspace(0.1, 3, VOCABULARY)
        loss = F.cross_entropy(outputs.logits.flatten(0, 1), labels.flatten(), weight)
        return (loss, outputs) if return_outputs else loss


def with_adapter():
    config = peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(language_model(), config)


def experts():
    sizes = {"num_local_experts": 4, "num_experts_per_tok": 2}
    return language_model("mixtral", **sizes, output_router_logits=True, router_aux_loss_coef=0.1)


@pytest.mark.parametrize(
    ("make_model", "options"),
    [
        (language_model, {"kind": OwnLoss, "gradient_accumulation_steps": 2}),
        (language_model, {"label_smoothing_factor": 0.1}),
        (language_model, {"activation_checkpointing": True}),
        (with_adapter, {}),
        (experts, {}),
    ],
    ids=["own loss", "label smoothing", "checkpointing", "adapter", "router's balance"],
)
def test_hugging_face_with(make_model, options):
    compare(lambda: hugging_face(make_model(), texts(32), **options))


def test_hugging_face_in_mixed_precision():
    def run(tokens):
        trainer = attach(hugging_face(language_model(), texts(32), bf16=True))
        limit = Limit(first_layer(trainer.model), tokens)
        return train_and_evaluate(trainer)[0], limit.failures

    (expected, _), (got, failures) = run(9999), run(90)
    assert failures
    assert_close(got, expected, atol=5e-4, rtol=0)


def test_hugging_face_predicts_in_slices():
    expected = hugging_face(language_model(), None).predict(texts(16))
    trainer = attach(hugging_face(language_model(), None))
    limit = Limit(first_layer(trainer.model), 90)
    got = trainer.predict(texts(16))
    assert limit.failures
    assert_close(got[:2], expected[:2])
    assert got.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], abs=1e-5)


def test_a_run_that_never_runs_out_is_bit_identical(caplog):
    def make():
        model = language_model(attention_dropout=0.2)
        return hugging_face(model, texts(48), gradient_accumulation_steps=2, optim="adamw_torch")

    assert_close(train_and_evaluate(attach(make())), train_and_evaluate(make()), atol=0, rtol=0)
    runs = [fit(language_model(attention_dropout=0.2), texts(32), way) for way in (True, False)]
    assert_close(*runs, atol=0, rtol=0)
    assert not [record for record in caplog.records if record.name == "gpu_headroom"]


@pytest.mark.parametrize("method", ["SFT", "DPO", "Reward"])
def test_trl(method):
    tokens = 45 if method == "SFT" else 130
    compare(lambda: in_trl(method, gradient_accumulation_steps=2), tokens)


def test_sentence_transformers_with_in_batch_negatives(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    steady = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(
        vocab_size=VOCABULARY, num_attention_heads=2, **sizes, **steady
    )
    transformers.BertModel(config).save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)

    def make():
        model, rows = (
            st.SentenceTransformer(str(tmp_path), device="cpu"),
            table("anchor", "positive"),
        )
        loss = st.sentence_transformer.losses.MultipleNegativesRankingLoss(model)
        args = arguments(st.SentenceTransformerTrainingArguments)
        return st.SentenceTransformerTrainer(model, args, rows, rows, loss)

    compare(make, tokens=45)


@pytest.mark.parametrize("options", [{}, {"accumulate_grad_batches": 5}])
def test_lightning_with_clipping(options, caplog):
    expected, model = fit(language_model(), texts(192), False, **options), language_model()
    limit = Limit(first_layer(model), 90)
    assert_same_run(fit(model, texts(192), True, **options), expected)
    assert {"forward", "backward"} <= set(limit.failures) and len(limit.failures) <= 12
    assert caplog.text.count("training ran out of memory") == 1


def test_lightning_predicts_in_slices():
    module = Module(language_model())
    expected = lightning_trainer().predict(module, loader(texts(16)))
    limit = Limit(first_layer(module), 90)
    assert_close(attach(lightning_trainer()).predict(module, loader(texts(16))), expected)
    assert limit.failures


class Classifier(lightning.LightningModule):
    def __init__(self, room):
        super().__init__()
        torch.manual_seed(0)
        self.room, self.layer, self.shown = room, torch.nn.Linear(4, 3), []
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)

    def training_step(self, batch, batch_idx):
        assert isinstance(batch, list)
        logits = self.layer(batch[0].mul_(2))
        self.accuracy(logits, batch[1])
        self.log("accuracy", self.accuracy, on_step=True, on_epoch=True)
        if len(logits) > self.room:
            raise torch.OutOfMemoryError(OUT_OF_MEMORY)
        return {"loss": F.cross_entropy(logits, batch[1]), "logits": logits}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.shown.append((outputs, self.trainer.callback_metrics["accuracy_step"]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def test_lightning_counts_each_row_once_in_metrics_and_outputs():
    def run(room):
        module, trainer = Classifier(room), attach(lightning_trainer())
        rows = torch.utils.data.TensorDataset(torch.randn(40, 4), torch.randint(3, (40,)))
        trainer.fit(module, torch.utils.data.DataLoader(rows, 20))
        return module.state_dict(), module.shown, trainer.callback_metrics

    assert_close(run(room=6), run(room=20))


def test_an_optimizer_that_runs_out_is_named():
    class Greedy(torch.optim.Adam):
        def _init_group(self, *_):
            raise torch.OutOfMemoryError(OUT_OF_MEMORY)

    trainer = attach(hugging_face(language_model(), texts(8)))
    trainer.optimizer = Greedy(trainer.model.parameters())
    with pytest.raises(torch.OutOfMemoryError) as raised:
        trainer.train()
    assert "the optimizer ran out of memory" in raised.value.__notes__[-1]


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[3] / "docs" / "training.md").read_text()
    first, second = re.findall(r"(?ms)^```python\n(.*?)^```", page)
    trainer = hugging_face(language_model(), texts(8))
    exec(first, {"trainer": trainer})
    assert trainer.state.global_step == 1
    exec(second, {})


def test_what_cannot_be_run_again_is_refused_by_name():
    trainer = hugging_face(language_model(), texts(8), auto_find_batch_size=True)
    with pytest.raises(ValueError, match="auto_find_batch_size"):
        attach(trainer)
    trainer.is_deepspeed_enabled = True
    with pytest.raises(ValueError, match="DeepSpeed"):
        attach(trainer)

    strategy = lightning.pytorch.strategies.ModelParallelStrategy()
    with pytest.raises(ValueError, match="ModelParallelStrategy"):
        attach(lightning_trainer(strategy=strategy))
    module = Module(language_model())
    module.automatic_optimization = False
    with pytest.raises(ValueError, match="manual optimization"):
        attach(lightning_trainer()).fit(module, loader(texts(8)))
    with pytest.raises(TypeError, match="not a Module"):
        attach(module)
