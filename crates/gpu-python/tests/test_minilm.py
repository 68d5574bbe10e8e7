from folders import BENCHMARKS, importing

PROGRAM = """
import pytest, torch
from minilm import Embedder, make_texts
from real_jobs.limits import Rlimit
from gpu_headroom import map_batches

embed, texts = Embedder(), make_texts(512)
with Rlimit().imposed(256 << 20):
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        embed(texts)
    vectors = torch.stack(map_batches(embed, texts, lengths=len))

# In order of length, which saves minutes of padding.
for rows in torch.tensor([len(text) for text in texts]).argsort().split(32):
    torch.testing.assert_close(vectors[rows], embed([texts[row] for row in rows]))
print(*vectors.shape)
"""


def test_minilm_embeds_under_a_limit_that_one_batch_exceeds(python):
    assert python("-c", PROGRAM, env=importing(BENCHMARKS)).stdout == "512 384\n"
