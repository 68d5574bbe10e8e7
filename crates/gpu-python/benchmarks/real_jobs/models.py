"""Runs a real model. Its best fixed size is found by trying."""

import functools
import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from real_jobs import contenders
from real_jobs.contenders import Contender, Work
from real_jobs.job import MIB
from real_jobs.limits import LIMITS, Limit, Rlimit
from real_jobs.report import Case, Row
from real_jobs.trial import Send, Trial, in_new_process, measure

ROOM = 256 * MIB
# No model here fits this many items.
_LARGEST_SIZE = 2048


def encoder(seed: int) -> Work:
    """MiniLM on texts of mixed length."""
    from minilm import Embedder, make_texts

    embed, texts = Embedder(), make_texts(512, seed)
    return Work(lambda batch: embed(batch).numpy(), texts, len(texts), len)


def generate(seed: int) -> Work:
    """distilgpt2 adds eight tokens to short prompts."""
    from minilm import make_texts
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, new = "distilbert/distilgpt2", 8
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(name)
    options = {"max_new_tokens": new, "min_new_tokens": new, "pad_token_id": tokenizer.eos_token_id}

    def complete(batch: list[str]) -> Any:
        tokens = tokenizer(batch, padding=True, return_tensors="pt")
        return model.generate(**tokens, **options)[:, -new:].tolist()

    rng = random.Random(seed)
    prompts = [" ".join(text.split()[: rng.randint(4, 12)]) for text in make_texts(192, seed)]
    return Work(complete, prompts, len(prompts), lambda prompt: len(prompt.split()) + new)


def cnn(seed: int) -> Work:
    """ResNet-18 on images of 128 by 128."""
    import timm
    import torch

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    images = np.random.default_rng(seed).random((512, 3, 128, 128), np.float32)

    @torch.inference_mode()
    def classify(batch: list[Any]) -> Any:
        return model(torch.from_numpy(np.stack(batch))).numpy()

    return Work(classify, list(images), len(images))


def jitted(seed: int) -> Work:
    """Attention over 30,000 keys in JAX, which compiles for each new size."""
    import jax

    rng = np.random.default_rng(seed)
    keys, queries = (rng.standard_normal((count, 32), np.float32) for count in (30_000, 30_000))
    attend = jax.jit(lambda keys, batch: jax.nn.softmax(batch @ keys.T) @ keys)
    on_device = jax.device_put(keys)
    return Work(
        lambda batch: np.array(attend(on_device, np.stack(batch))), list(queries), len(queries)
    )


MODELS: dict[str, Callable[[int], Work]] = {
    model.__name__: model for model in (encoder, generate, cnn, jitted)
}
# What each spends seconds importing.
LIBRARIES = {
    "encoder": "transformers.models.bert.modeling_bert",
    "generate": "transformers.models.gpt2.modeling_gpt2",
    "cnn": "timm",
    "jitted": "jax",
}


def _trial(case: Case, contender: Contender, limit: Limit, room: int) -> Trial:
    def body(send: Send) -> None:
        work = MODELS[case.family](case.seed)
        # Thread pools start on first use, and their stacks are no part of a batch.
        work.fn(list(work.items)[:2])
        measure(contender, work, limit, room, send)

    return in_new_process(body, limit)


def _two_batches(size: int, work: Work) -> list[Any]:
    items = sorted(work.items, key=work.lengths, reverse=True) if work.lengths else list(work.items)
    return contenders.fixed(size, Work(work.fn, items, min(2 * size, work.count)))


def _sorting(contender: Contender) -> Contender:
    return functools.partial(contenders.longest_first, contender)


def _best_size(case: Case, room: int) -> tuple[int, Trial]:
    """To within an eighth. Each try is a new process, since a failure leaves the heap in pieces."""

    def attempt(loop: Contender) -> Trial:
        return _trial(case, loop, Rlimit(), room)

    fits, fails = 1, _LARGEST_SIZE
    while fails > fits * 9 // 8 + 1:
        size = max(fits + 1, math.isqrt(fits * fails))
        if attempt(functools.partial(_two_batches, size)).outcome == "ok":
            fits = size
        else:
            fails = size
    while (whole := attempt(_sorting(functools.partial(contenders.fixed, fits)))).outcome != "ok":
        if fits == 1:
            raise RuntimeError(f"no fixed size runs {case}: {whole.outcome}")
        fits = fits * 7 // 8
    return fits, whole


def run(case: Case, names: Sequence[str]) -> list[Row]:
    """Every loop but ours gets its items sorted for it, which makes it twice as fast on texts."""
    limit = LIMITS[case.limit]()
    size, best = _best_size(case, int(ROOM * limit.share))
    loops = {name: _sorting(loop) for name, loop in contenders.PEERS.items()}
    loops["ours"] = contenders.ours
    trials = {"fixed": best}
    for name in filter(loops.__contains__, names):
        trials[name] = _trial(case, loops[name], limit, ROOM).check(best.results)
    return Row.of(case, trials, size, len(best.sizes), None)
