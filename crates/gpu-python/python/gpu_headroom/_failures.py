"""Reading an exception, and letting go of what it holds."""

import logging
import traceback
from collections.abc import Iterator

from gpu_headroom import _native
from gpu_headroom._native import Verdict

log = logging.getLogger("gpu_headroom")

# Python raises these for a mistake in the program, and no library for a device's failure.
_MISTAKES = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    ImportError,
    LookupError,
    NameError,
    NotImplementedError,
    TypeError,
    ValueError,
)


def classify(failure: BaseException | str | bytes, /) -> Verdict:
    """Says what kind of failure an exception or a log shows, and whether a smaller batch can help.

    For an exception it reads `__cause__`, `__context__` and the members of exception groups too.

    >>> classify("CUDA out of memory. Tried to allocate 2.00 GiB").class_
    'device_oom'
    """
    if isinstance(failure, BaseException):
        return _native.classify(describe(failure), b"")
    if isinstance(failure, str):
        failure = failure.encode(errors="replace")
    if not isinstance(failure, bytes):
        raise TypeError(f"classify takes an exception or text, not {type(failure).__name__}")
    return _native.classify(None, failure)


def judge(error: BaseException, stderr: bytes, outer: BaseException | None = None) -> Verdict:
    """The verdict on a call that raised `error`, and wrote `stderr` while it ran.

    A call may log a failure that it has handled. So stderr speaks only for an exception that says
    nothing itself, and is proof only if that exception is a known disguise.
    """
    message = describe(error, outer)
    alone = _native.classify(message, b"")
    if not stderr or speaks_for_itself(error, alone):
        return alone
    verdict = _native.classify(message, stderr)
    is_hearsay = alone.class_ == "other" and verdict.class_ in ("device_oom", "host_oom")
    return verdict._suspected() if is_hearsay else verdict


def speaks_for_itself(error: BaseException, verdict: Verdict) -> bool:
    """Whether the `verdict` on the exception alone is final."""
    if verdict.class_ == "other":
        return type(error).__module__ == "builtins" and isinstance(error, _MISTAKES)
    return verdict.class_ != "suspected_oom"


def chain(error: BaseException, outer: BaseException | None = None) -> Iterator[BaseException]:
    """The error and all that led to it, once each, outermost first.

    `outer` was already being handled when the failed call began, so it explains nothing.
    """
    seen, waiting = {id(error)}, [error]
    while waiting:
        link = waiting.pop()
        yield link
        members = getattr(link, "exceptions", ()) if "ExceptionGroup" in _ancestry(link) else ()
        context = None if link.__context__ is outer else link.__context__
        for earlier in (context, link.__cause__, *members):
            if earlier is not None and id(earlier) not in seen:
                seen.add(id(earlier))
                waiting.append(earlier)


def _ancestry(error: BaseException) -> str:
    """By name, since on Python 3.10 exception groups come from a package."""
    return " ".join(kind.__name__ for kind in type(error).__mro__)


def describe(error: BaseException, outer: BaseException | None = None) -> str:
    """The chain as the classifier reads it: types and messages, the root cause first."""
    lines = [_headline(link) for link in chain(error, outer)]
    return "\n".join(reversed(lines)).encode(errors="replace").decode()


def _headline(error: BaseException) -> str:
    # A library's subclass, such as NumPy's, need not have the word in its name.
    kind = MemoryError if isinstance(error, MemoryError) else type(error)
    module = "" if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}."
    try:
        message = str(error)
    except Exception:
        message = ""
    return f"{module}{kind.__name__}: {message}".removesuffix(": ")


def add_note(error: BaseException, note: str) -> None:
    """`BaseException.add_note`, which Python 3.10 lacks."""
    error.__dict__.setdefault("__notes__", []).append(note)


def drop_tracebacks(error: BaseException, outer: BaseException | None = None) -> None:
    """Frees the failed call's tensors, and keeps each traceback as text in a note.

    Clearing the frames is not enough, since a frame still holds its function's closure.
    """
    for link in chain(error, outer):
        if (trace := link.__traceback__) is not None:
            add_note(link, "".join(["Raised at:\n", *traceback.format_tb(trace)]).rstrip())
            link.__traceback__ = None
