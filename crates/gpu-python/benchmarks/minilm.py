"""The job that the benchmarks time and the tests check: MiniLM on texts of mixed length."""

import random

import torch
from transformers import AutoModel, AutoTokenizer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_WORDS = "the a memory batch river of light and stone carries seven quiet machines home".split()  # noqa: SIM905


def make_texts(count: int = 512, seed: int = 0) -> list[str]:
    """Mostly sentences, with a long tail of paragraphs of up to 250 words."""
    rng = random.Random(seed)
    lengths = (min(3 + int(rng.lognormvariate(2.8, 1.0)), 250) for _ in range(count))
    return [" ".join(rng.choices(_WORDS, k=length)) for length in lengths]


class Embedder:
    """The model card's recipe: the mean over the tokens, normalised."""

    def __init__(self) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self._model = AutoModel.from_pretrained(MODEL).eval()
        # Thread pools start on first use, and their stacks belong to the baseline.
        self(make_texts(4))

    @torch.inference_mode()
    def __call__(self, texts: list[str]) -> torch.Tensor:
        tokens = self._tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        states = self._model(**tokens).last_hidden_state
        return torch.nn.functional.normalize((states * tokens.attention_mask[..., None]).sum(1))
