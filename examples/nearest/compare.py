"""Checks the nearest example against NumPy: its answers, its time and its resident memory."""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

MIB = 1 << 20
CHUNK = 256

Points = NDArray[np.floating]
Indices = NDArray[np.int64]


def chunked_numpy(data: Points, queries: Points, k: int) -> Indices:
    """The usual way: a matrix product and argpartition, a chunk of queries at a time."""
    half_norms = 0.5 * np.einsum("ij,ij->i", data, data)
    found = []
    for start in range(0, len(queries), CHUNK):
        scores = queries[start : start + CHUNK] @ data.T
        np.subtract(half_norms, scores, out=scores)
        best = np.argpartition(scores, k - 1, axis=1)[:, :k]
        order = np.argsort(np.take_along_axis(scores, best, axis=1), axis=1)
        found.append(np.take_along_axis(best, order, axis=1))
    return np.concatenate(found)


def count_wrong(data: Points, queries: Points, found: Indices) -> int:
    """The queries whose neighbours differ from NumPy's in float64 by more than a tie."""
    centre = data.mean(axis=0, dtype=np.float64)
    data, queries = data - centre, queries - centre
    expected = chunked_numpy(data, queries, found.shape[1])
    wrong = 0
    for query, ours, theirs in zip(queries, found, expected, strict=True):
        distances = [np.square(data[rows] - query).sum(axis=1) for rows in (ours, theirs)]
        is_tie = np.allclose(distances[0], np.sort(distances[1]), rtol=1e-9, atol=0)
        wrong += not is_tie or len(set(ours)) < len(ours)
    return wrong


def run(command: list[str]) -> tuple[float, float, int]:
    """The wall seconds, CPU seconds and peak resident bytes of a command."""
    start = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command, stderr=subprocess.DEVNULL).pid, 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


def save_minilm(folder: Path) -> tuple[Path, Path]:
    """Saves MiniLM's word embeddings as data, and 4,096 of them as queries."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    weights = hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    data = load_file(weights)["embeddings.word_embeddings.weight"]
    np.save(folder / "data.npy", data)
    np.save(folder / "queries.npy", np.random.default_rng(0).choice(data, 4096, replace=False))
    return folder / "data.npy", folder / "queries.npy"


def compare(args: argparse.Namespace, folder: Path) -> bool:
    files = args.files or save_minilm(folder)
    command = [args.program, "--backend=host", f"--data={files[0]}", f"--queries={files[1]}"]
    command += [f"-k{args.k}", f"--memory={args.mib}MiB", f"--out={folder / 'out.npy'}"]
    data, queries = map(np.load, files)
    ours, theirs = [], []
    # A child's peak of resident memory starts at its parent's, so a small process starts it.
    with multiprocessing.get_context("spawn").Pool(1) as starter:
        for _ in range(args.rounds):
            ours.append(starter.apply(run, [command]))
            wall, cpu = time.perf_counter(), time.process_time()
            chunked_numpy(data, queries, args.k)
            theirs.append((time.perf_counter() - wall, time.process_time() - cpu))

    our_wall, our_cpu, resident = map(statistics.median, zip(*ours, strict=True))
    their_wall, their_cpu = map(statistics.median, zip(*theirs, strict=True))
    allowed = (args.mib + 64) * MIB + sum(file.stat().st_size for file in files)
    wrong = count_wrong(data, queries, np.load(folder / "out.npy"))
    print(f"nearest:  {our_wall:.2f} s ({our_cpu:.2f} s of CPU), with reading and writing files")
    print(f"NumPy:    {their_wall:.2f} s ({their_cpu:.2f} s of CPU), with the arrays in memory")
    print(f"resident: {resident / MIB:.0f} MiB of {allowed / MIB:.0f} MiB allowed")
    print(f"wrong:    {wrong} of {len(queries)} queries")
    return bool(wrong == 0 and resident < allowed and our_wall <= their_wall)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="target/release/examples/nearest")
    parser.add_argument("--files", nargs=2, type=Path, help="data and queries (default: MiniLM's)")
    parser.add_argument("-k", type=int, default=10)
    parser.add_argument("--mib", type=int, default=96, help="the budget")
    parser.add_argument("--rounds", type=int, default=5)
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(not compare(parser.parse_args(), Path(temporary)))
