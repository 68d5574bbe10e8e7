"""Changing one object's behaviour for a while, and leaving no trace of it."""

import contextlib
from collections.abc import Iterator

_ABSENT = object()


@contextlib.contextmanager
def patched(owner: object, name: str, value: object) -> Iterator[None]:
    """Shadows a method or an attribute. It goes around `setattr`, which modules override."""
    attributes = vars(owner)
    before = attributes.get(name, _ABSENT)
    attributes[name] = value
    try:
        yield
    finally:
        if before is _ABSENT:
            attributes.pop(name, None)
        else:
            attributes[name] = before
