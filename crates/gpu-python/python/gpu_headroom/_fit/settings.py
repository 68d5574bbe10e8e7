"""How the script has set up PyTorch's allocator."""

import os

from .ledger import ledger

_OFF_THE_CARD = ("pinned_", "release_lock_on_cudamalloc", "graph_capture_record_stream_reuse")


def read_environment() -> None:
    """Called at the first allocation, as scripts set these in their first lines."""
    apply(os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", ""))
    if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") != "0":
        ledger.refuse("PYTORCH_NO_CUDA_MEMORY_CACHING")


def apply(text: str) -> None:
    for option in filter(None, text.replace(" ", "").split(",")):
        name, _, value = option.partition(":")
        if name == "expandable_segments" and value in ("True", "False"):
            ledger.settings[name] = value == "True"
        elif name == "max_split_size_mb" and value.isdecimal():
            ledger.settings[name] = int(value)
        elif name == "garbage_collection_threshold":
            ledger.guess(f"the allocator is replayed without {option}")
        elif option != "backend:native" and not name.startswith(_OFF_THE_CARD):
            ledger.refuse(f"the allocator option {option}")
