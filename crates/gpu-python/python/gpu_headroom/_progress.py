"""The progress bar."""

import contextlib
import sys
from typing import Any


def progress_bar(total: int | None, wanted: bool | None) -> Any:
    """A tqdm bar, or `None`. By default there is one only where someone is watching."""
    if not (_is_watched() if wanted is None else wanted):
        return None

    from tqdm.auto import tqdm

    return tqdm(total=total, unit="item", dynamic_ncols=True, delay=0 if wanted else 1)


def _is_watched() -> bool:
    # Programs put anything in the place of stderr: nothing, a closed file, a tee with two methods.
    with contextlib.suppress(AttributeError, ValueError):
        return "ipykernel" in sys.modules or sys.stderr.isatty()
    return False
