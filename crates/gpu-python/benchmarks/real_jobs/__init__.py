"""Batched jobs in real processes under real limits, beside the best fixed size and two peers.

Run `python -m real_jobs --help` in the folder above this one.
"""

import os

# Each thread of OpenBLAS takes tens of MiB, and no job here multiplies with NumPy.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
