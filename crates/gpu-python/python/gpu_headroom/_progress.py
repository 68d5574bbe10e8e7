"""The progress bar."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(total: int | None, wanted: bool | None) -> Iterator[Callable[[int], bool] | None]:
    """Gives the function that moves the bar, if there is one. Enter it before tapping stderr."""
    is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not (is_watched if wanted is None else wanted):
        yield None
        return

    from tqdm.auto import tqdm

    with contextlib.ExitStack() as stack:
        file = sys.stderr
        if file is sys.__stderr__:
            # Descriptor 2 is about to become a pipe, which has no width.
            file = stack.enter_context(open(os.dup(2), "w", encoding=sys.stderr.encoding))
        delay = 0 if wanted else 1
        bar = tqdm(total=total, file=file, unit="item", dynamic_ncols=True, delay=delay)
        stack.callback(bar.close)

        def move_to(settled: int) -> bool:
            bar.update(settled - bar.n)
            return True

        yield move_to
