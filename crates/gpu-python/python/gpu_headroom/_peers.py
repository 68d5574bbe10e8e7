"""Keeps a replacement from retrying on one rank of several."""

import os
import sys

from gpu_headroom._failures import add_note


def refuse_among_ranks(error: Exception) -> None:
    """Raises `error` if there are other ranks, which would wait for ever on one that retried."""
    if (count := _count_ranks()) > 1:
        add_note(
            error,
            f"gpu-headroom does not retry on one rank of {count}, since the others would hang. "
            "Wrap the launcher in `gpu-headroom run`, or use `gpu_headroom.torch.TrainStep`. "
            "If the ranks never wait for each other here, pass `alone=True`.",
        )
        raise error


def _count_ranks() -> int:
    torch = sys.modules.get("torch.distributed")
    if torch and torch.is_available() and torch.is_initialized():
        return int(torch.get_world_size())
    jax = sys.modules.get("jax")
    if jax and jax.process_count() > 1:
        return int(jax.process_count())
    # The group may be yet to form, and its ranks would then have different sizes.
    count = os.environ.get("WORLD_SIZE" if "LOCAL_RANK" in os.environ else "HOROVOD_SIZE", "")
    return int(count) if count.isdecimal() else 1
