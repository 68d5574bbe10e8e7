"""Tiny real models under real trainers, and a limit that makes them run out on demand."""

import tempfile
import weakref

import datasets
import lightning
import tokenizers
import torch
import torch.nn.functional as F
import transformers
from failures import OUT_OF_MEMORY
from torch.testing import assert_close

from gpu_headroom.torch import attach

VOCABULARY = 96


def language_model(family="llama", **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0}
    options = {"vocab_size": VOCABULARY, **sizes, **heads, **options}
    config = transformers.AutoConfig.for_model(family, **options)
    return transformers.AutoModelForCausalLM.from_config(config)


def texts(count, seed=0, longest=40):
    """Rows of mixed length, with a prompt that has no labels."""
    generator = torch.Generator().manual_seed(seed)
    lengths = 4 + (torch.rand(count, generator=generator) ** 3 * (longest - 4)).long()
    rows = [torch.randint(1, VOCABULARY, (n,), generator=generator).tolist() for n in lengths]
    return [{"input_ids": row, "labels": [-100, -100, *row[2:]]} for row in rows]


def collate(rows):
    def pad(name, value):
        columns = [torch.tensor(row[name]) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(columns, batch_first=True, padding_value=value)

    ids = pad("input_ids", 0)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": pad("labels", -100)}


class Limit:
    """Makes a layer run out above so many tokens, by turns in forward and in backward."""

    def __init__(self, layer, tokens):
        self.tokens, self.failures = tokens, []
        layer.register_forward_hook(self.check)

    def check(self, layer, inputs, output):
        hidden = output[0] if isinstance(output, tuple) else output
        if hidden.shape[0] * hidden.shape[1] > self.tokens:
            if hidden.requires_grad and self.failures[-1:] != ["backward"]:
                hidden.register_hook(lambda _: self.fail("backward"))
            else:
                self.fail("forward")

    def fail(self, phase):
        self.failures.append(phase)
        raise torch.OutOfMemoryError(OUT_OF_MEMORY)


class SavedLimit:
    """Runs out when what is kept for backward passes so many bytes, as a device would."""

    def __init__(self, limit):
        self.limit, self.failures, self.most, self.kept = limit, 0, 0, weakref.WeakSet()

    def applied(self):
        return torch.autograd.graph.saved_tensors_hooks(self.keep, lambda kept: kept.tensor)

    def keep(self, tensor):
        kept = Kept(tensor.detach())
        if not isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter):
            self.kept.add(kept)
        storages = {k.tensor.data_ptr(): k.tensor.nbytes for k in self.kept}
        self.most = max(self.most, sum(storages.values()))
        if sum(storages.values()) > self.limit:
            self.failures += 1
            raise torch.OutOfMemoryError(OUT_OF_MEMORY)
        return kept


class Kept:
    def __init__(self, tensor):
        self.tensor = tensor


def arguments(kind=transformers.TrainingArguments, **options):
    """With SGD, since Adam makes a whole step of the rounding in a gradient that is nothing."""
    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "logging_steps": 1}
    sizes = {"per_device_train_batch_size": 8, "per_device_eval_batch_size": 8}
    training = {"num_train_epochs": 1, "optim": "sgd", "learning_rate": 0.1, "use_cpu": True}
    return kind(tempfile.mkdtemp(), **{**quiet, **sizes, **training, "bf16": False, **options})


def hugging_face(model, rows, kind=transformers.Trainer, **options):
    return kind(
        model, arguments(**options), collate, train_dataset=rows, eval_dataset=texts(24, seed=1)
    )


def tokenizer():
    words = {"<pad>": 0, "<end>": 1} | {str(word): word for word in range(2, VOCABULARY)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<end>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", eos_token="<end>"
    )


def table(*names):
    def column(seed):
        return [" ".join(map(str, row["input_ids"])) + " " for row in texts(24, seed, longest=20)]

    return datasets.Dataset.from_dict({name: column(seed) for seed, name in enumerate(names)})


def in_trl(method, **options):
    import trl

    model, extra = language_model(), {"ref_model": language_model()} if method == "DPO" else {}
    rows = table("text") if method == "SFT" else table("prompt", "chosen", "rejected")
    if method == "Reward":
        model.config.num_labels = 1
        model = transformers.AutoModelForSequenceClassification.from_config(model.config)
    args = arguments(getattr(trl, f"{method}Config"), **options)
    data = {"train_dataset": rows, "eval_dataset": rows, "processing_class": tokenizer()}
    return getattr(trl, f"{method}Trainer")(model, args=args, **data, **extra)


def train_and_evaluate(trainer):
    """The weights, and all that was logged but the times."""
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    trainer.evaluate()
    logs = [
        {
            key: float(value)
            for key, value in log.items()
            if "time" not in key and "_per_" not in key
        }
        for log in trainer.state.log_history
    ]
    return trainer.model.state_dict(), logs


class Module(lightning.LightningModule):
    """Takes a mean over tokens, and logs in every way that slices could get wrong."""

    def __init__(self, model):
        super().__init__()
        self.model, self.history, self.after_backward = model.train(), [], 0

    def step(self, batch, stage):
        logits = self.model(batch["input_ids"], batch["attention_mask"]).logits[:, :-1]
        labels = batch["labels"][:, 1:]
        loss = F.cross_entropy(logits.transpose(1, 2), labels)
        right = (logits.argmax(-1) == labels).sum() / (labels != -100).sum()
        metrics = {"loss": loss, "perplexity": loss.exp(), "accuracy": right}
        named = {f"{stage}_{name}": value for name, value in metrics.items()}
        self.log_dict(named, on_step=False, on_epoch=True, batch_size=len(labels), sync_dist=True)
        self.history.append(loss.item())
        return loss

    def training_step(self, batch, batch_idx):
        return self.step(batch, "train")

    def validation_step(self, batch, batch_idx):
        self.step(batch, "eval")

    def predict_step(self, batch, batch_idx):
        return self.model(batch["input_ids"], batch["attention_mask"]).logits

    def on_after_backward(self):
        self.after_backward += 1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


def loader(rows, size=8):
    return torch.utils.data.DataLoader(rows, size, collate_fn=collate)


def lightning_trainer(**options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    once = {"max_epochs": 1, "enable_checkpointing": False, "num_sanity_val_steps": 0}
    return lightning.Trainer(accelerator="cpu", **{**quiet, **once, **options})


def fit(model, rows, attached, size=8, **options):
    """The weights, and all that was logged."""
    module, trainer = Module(model), lightning_trainer(gradient_clip_val=0.5, **options)
    if attached:
        attach(trainer)
    trainer.fit(module, loader(rows, size), loader(texts(24, seed=1), size))
    return model.state_dict(), (trainer.callback_metrics, module.history, module.after_backward)


def assert_same_run(got, expected):
    assert_close(got[0], expected[0], atol=1e-5, rtol=0)
    assert_close(got[1], expected[1], atol=1e-4, rtol=1e-5)
