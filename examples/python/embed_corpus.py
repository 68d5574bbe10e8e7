"""Embeds each line of a text file. After a kill, the same command goes on where it was.

python embed_corpus.py corpus.txt vectors.npy
"""

import argparse
from pathlib import Path

import numpy as np
from gpu_headroom import Batcher
from sentence_transformers import SentenceTransformer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="UTF-8, with one text a line")
    parser.add_argument("vectors", type=Path, help="the .npy file to write, with one row a line")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    args = parser.parse_args()

    with args.corpus.open(encoding="utf-8-sig") as lines:
        texts = [line.strip() for line in lines]
    model = SentenceTransformer(args.model)
    embed = Batcher(
        lambda batch: model.encode(batch, batch_size=len(batch)),
        lengths=lambda text: len(text) + 1,
    )
    checkpoint = args.vectors.with_suffix(".checkpoint")
    np.save(args.vectors, embed.map(texts, checkpoint=checkpoint))
    checkpoint.unlink()


if __name__ == "__main__":
    main()
