"""Finds the line of the user's own code that is running."""

import functools
import os
import sys
import threading
import traceback
from collections.abc import Container, Iterator
from types import FrameType
from typing import NamedTuple

_NOT_THE_USERS = (os.path.dirname(os.__file__) + os.sep, os.path.dirname(__file__) + os.sep, "<")
_START = os.getcwd() + os.sep

scripts: set[str] = set()
"""The user's even if installed, as with `python -m`."""


class Site(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@functools.cache
def is_users(file: str) -> bool:
    is_installed = "/site-packages/" in file or "/dist-packages/" in file
    return file in scripts or not (is_installed or file.startswith(_NOT_THE_USERS))


def of(frame: FrameType, line: int | None = None) -> Site:
    code = frame.f_code
    return Site(code.co_filename.removeprefix(_START), line or frame.f_lineno or 0, code.co_name)


def current() -> Site:
    """A library's thread works for the line at which the main thread stands."""
    frame = _innermost(sys._getframe(1))
    frame = frame or _innermost(sys._current_frames().get(threading.main_thread().ident or 0))
    return of(frame) if frame else Site(min(scripts, default="").removeprefix(_START), 0, "")


def calling_modules() -> Iterator[str]:
    """Innermost first."""
    return (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe())
    )


def is_called_by_user(*, through: Container[str] = ()) -> bool:
    """Whether the user's code made this call itself, or by way of only those modules."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals
        if module.get("__package__") != __package__ and module.get("__name__") not in through:
            return is_users(frame.f_code.co_filename)
    return False


def _innermost(frame: FrameType | None) -> FrameType | None:
    while frame and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame
