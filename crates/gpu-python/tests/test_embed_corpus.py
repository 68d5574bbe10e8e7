from folders import BENCHMARKS, EXAMPLES, importing

PROGRAM = """
import multiprocessing, random, sys, time
from pathlib import Path
import numpy as np, torch
import embed_corpus
from minilm import make_texts
from real_jobs.limits import Rlimit
from sentence_transformers import SentenceTransformer

# oneDNN keeps code for each shape, which in so little room can leave none for a batch.
torch.backends.mkldnn.enabled = False
COUNT = 600
folder, rng, fork = Path(sys.argv[1]), random.Random(0), multiprocessing.get_context("fork")
(folder / "corpus").write_text("\\n".join(text[:150] for text in make_texts(COUNT)))
encoded = fork.RawValue("i")


def job(name):
    plain = SentenceTransformer.encode

    def encode(model, batch, **options):
        if not encoded.value:
            plain(model, batch[:1])
            Rlimit().impose(64 << 20)
        vectors = plain(model, batch, **options)
        encoded.value += len(batch)
        return vectors

    SentenceTransformer.encode = encode
    sys.argv[1:] = [str(folder / "corpus"), str(folder / name)]
    embed_corpus.main()


def run(name, kill_after=None):
    encoded.value = 0
    process = fork.Process(target=job, args=[name])
    process.start()
    if kill_after:
        while process.is_alive() and encoded.value < kill_after:
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 0.01))
        process.kill()
    process.join()
    assert process.exitcode == (-9 if kill_after else 0), process.exitcode
    return encoded.value


run("unbroken.npy")
for _ in range(3):
    run("broken.npy", kill_after=rng.randint(10, 60))
assert run("broken.npy") < COUNT, "it started again from nothing"
unbroken, broken = np.load(folder / "unbroken.npy"), np.load(folder / "broken.npy")
np.testing.assert_allclose(broken, unbroken, atol=1e-5)
print(*broken.shape, *sorted(path.name for path in folder.iterdir()))
"""


def test_a_job_killed_three_times_ends_with_the_output_of_an_unbroken_run(python, tmp_path):
    done = python("-c", PROGRAM, tmp_path, env=importing(BENCHMARKS, EXAMPLES))
    assert done.stdout == "600 384 broken.npy corpus unbroken.npy\n"
