"""Checks of transformers, PEFT and Lightning."""

import resource
from pathlib import Path

import lightning
import torch
from checking import measured, near, run
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader, TensorDataset
from transformers import (
    AutoModelForCausalLM,
    LlamaConfig,
    MixtralConfig,
    Trainer,
    TrainingArguments,
)

SHAPE = dict(vocab_size=32000, hidden_size=1024, intermediate_size=2048, num_hidden_layers=2)
HEADS = dict(num_attention_heads=8, num_key_value_heads=2, pad_token_id=0)
CONFIG = LlamaConfig(**SHAPE, **HEADS)


def llama(config=CONFIG):
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def size(model):
    return sum(parameter.nbytes for parameter in model.parameters())


def tokens(*shape):
    return torch.randint(3, 32000, shape)


def check_from_pretrained_reads_no_weights():
    wide = LlamaConfig(**{**SHAPE, "hidden_size": 8192}, **HEADS)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    llama(wide).save_pretrained("wide", max_shard_size="600MB")
    for options in ({"device_map": "cuda"}, {"device_map": "auto"}, {"dtype": torch.float32}):
        with measured() as use:
            model = AutoModelForCausalLM.from_pretrained("wide", **options).to("cuda")
        near(use.kept, size(model))
        assert model.lm_head.weight is not model.model.embed_tokens.weight
        del model
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 200 * 1024


def check_generate_runs_to_its_limit():
    model, prompt = llama().cuda(), tokens(3, 10).cuda()
    for options in ({}, {"do_sample": True, "top_p": 0.9}, {"num_beams": 4}):
        assert model.generate(prompt, max_new_tokens=12, **options).shape == (3, 22), options


def check_a_mask_is_only_built_for_padding():
    model, ids = llama().cuda(), tokens(1, 16384).cuda()
    mask = torch.ones_like(ids)
    with measured() as full, torch.no_grad():
        model.model(ids, attention_mask=mask)
    mask[0, :5] = 0
    with measured() as padded, torch.no_grad():
        model.model(ids, attention_mask=mask)
    assert padded.peak - full.peak > 2 * 16384**2


def check_a_mixture_of_experts_trains():
    model, ids = llama(MixtralConfig(**SHAPE, **HEADS)).cuda(), tokens(2, 64).cuda()
    with measured() as use:
        model(ids, labels=ids).loss.backward()
    near(use.kept, size(model))


def check_adapters_alone_get_gradients():
    model = get_peft_model(llama().cuda(), LoraConfig(target_modules=["q_proj"], r=16))
    model.gradient_checkpointing_enable()
    ids = tokens(2, 64).cuda()
    with measured() as use:
        model.train()(input_ids=ids, labels=ids).loss.backward()
    assert use.kept == 2 * 2 * 16 * 1024 * 4
    model.save_pretrained("adapter")


def check_the_trainer_stops_early_and_evaluates():
    def texts(count, length):
        return [{"input_ids": ids, "labels": ids} for ids in tokens(count, length)]

    arguments = TrainingArguments(
        "trained",
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        num_train_epochs=50,
        bf16=True,
        eval_strategy="steps",
        eval_steps=5000,
        save_steps=5000,
        dataloader_num_workers=2,
        push_to_hub=True,
    )
    model = llama().float()
    trainer = Trainer(
        model, arguments, train_dataset=texts(4000, 16), eval_dataset=texts(800, 1024)
    )
    with measured() as use:
        trainer.train()
    assert trainer.state.global_step < 10 and trainer.optimizer.state
    assert use.peak > 2 * size(model) + 8 * 1024 * 32000 * 4
    trainer.save_model()
    assert Path("trained/model.safetensors").stat().st_size > size(model)


def check_lightning_stops_early_and_validates():
    class Model(lightning.LightningModule):
        validated = 0

        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(64, 1024)

        def training_step(self, batch):
            assert batch[0].is_cuda
            return self.layer(batch[0]).mean()

        def validation_step(self, batch):
            self.validated += 1
            self.log("loss", self.layer(batch[0]).mean())

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    model, data = Model(), TensorDataset(torch.randn(40000, 64))
    trainer = lightning.Trainer(
        max_epochs=100, precision="16-mixed", check_val_every_n_epoch=10, num_sanity_val_steps=0
    )
    trainer.fit(model, DataLoader(data, 4, num_workers=2), DataLoader(data, 4))
    assert trainer.global_step < 10 and 0 < model.validated < 20
    Model.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)


run(globals())
