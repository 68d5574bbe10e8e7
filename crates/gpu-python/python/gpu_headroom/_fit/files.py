"""Diverts the script's writes to a scratch folder, from which it can read them back.

What does not pass through Python is refused by the kernel: see `src/dry_run/confine.rs`.
"""

import builtins
import contextlib
import errno
import io
import os
import pathlib
import shutil
from collections.abc import Iterator
from typing import Any

from .patches import Function, around, on_import

_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_stat, _lstat, _mkdir, _listdir, _open = os.stat, os.lstat, os.mkdir, os.listdir, open
_rmtree = shutil.rmtree


class _Overlay:
    """A folder that lies over the whole file system."""

    top = ""
    passed: tuple[str, ...] = ()
    """Folders whose files are the dry run's own, or are no files."""

    def __init__(self) -> None:
        self.removed: set[str] = set()

    def absolute(self, path: Any) -> str | None:
        """`None` for a descriptor, or for a path that needs no diverting."""
        if not isinstance(path, (str, bytes, os.PathLike)) or not os.fspath(path):
            return None
        absolute = os.path.abspath(os.fsdecode(path))
        return None if (absolute + os.sep).startswith(self.passed) else absolute

    def is_removed(self, absolute: str) -> bool:
        parts = (absolute, *map(str, pathlib.PurePath(absolute).parents)) if self.removed else ()
        return not self.removed.isdisjoint(parts)

    def has_original(self, absolute: str) -> bool:
        return _exists(absolute) and not self.is_removed(absolute)


_overlay = _Overlay()


def for_reading(path: Any) -> Any:
    absolute = _overlay.absolute(path)
    if absolute is None:
        return path
    copy = _overlay.top + absolute
    if _overlay.is_removed(absolute) or (_exists(copy) and not _is_folder(absolute)):
        return copy
    return path


def for_writing(path: Any, *, keeps: bool = False) -> Any:
    """With `keeps`, the file starts as a copy of the real one."""
    absolute = _overlay.absolute(path)
    if absolute is None:
        return path
    copy, folder = _overlay.top + absolute, os.path.dirname(absolute)
    if _overlay.has_original(folder):
        os.makedirs(_overlay.top + folder, exist_ok=True)
    if not _exists(copy) and _overlay.has_original(absolute):
        if _is_folder(absolute):
            _mkdir(copy)
        elif keeps:
            with _open(absolute, "rb") as original, _open(copy, "wb") as target:
                shutil.copyfileobj(original, target)
    return copy


def install(scratch: str) -> None:
    _overlay.top = os.path.join(scratch, "files")
    _overlay.passed = (os.path.dirname(scratch) + os.sep, "/dev/", "/proc/")
    for name in ("stat", "lstat", "access", "readlink", "statvfs", "chdir", "listxattr"):
        _divert(os, name, lambda call, path, *a, **k: call(for_reading(path), *a, **k))
    for name in ("chmod", "chown", "utime", "truncate", "setxattr"):
        _divert(os, name, lambda call, path, *a, **k: call(for_writing(path, keeps=True), *a, **k))
    for name, replacement in _REPLACEMENTS.items():
        _divert(os, name, replacement)
    _divert(shutil, "rmtree", _remove_tree)
    _divert(io, "open", _open_file)
    builtins.open = io.open
    # In Python 3.10, pathlib holds its own references.
    if accessor := getattr(pathlib, "_NormalAccessor", None):
        for name in vars(accessor).keys() & {"stat", "chmod", "readlink", *_REPLACEMENTS}:
            setattr(accessor, name, staticmethod(io.open if name == "open" else getattr(os, name)))
    _divert_native_code()


def _divert(owner: object, name: str, replacement: Function) -> None:
    @around(owner, name)
    def _(call: Function, /, *args: Any, **kwargs: Any) -> Any:
        if any(key.endswith("dir_fd") and value is not None for key, value in kwargs.items()):
            return call(*args, **kwargs)
        named = [kwargs.pop(key) for key in ("file", "path", "src", "dst") if key in kwargs]
        return replacement(call, *args, *named, **kwargs)

    # `shutil` looks functions up in these before it passes them options.
    for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if getattr(owner, name).__wrapped__ in able:
            able.add(getattr(owner, name))


def _open_file(call: Function, path: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    # An opener is given the path, and comes back through `os.open`.
    if kwargs.get("opener"):
        return call(path, mode, *args, **kwargs)
    writes = not set(mode).isdisjoint("wax+")
    diverted = for_writing(path, keeps="w" not in mode) if writes else for_reading(path)
    return call(diverted, mode, *args, **kwargs)


def _open_descriptor(call: Function, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
    keeps = not flags & os.O_TRUNC
    diverted = for_writing(path, keeps=keeps) if flags & _WRITE_FLAGS else for_reading(path)
    return call(diverted, flags, *args, **kwargs)


def _remove(call: Function, path: Any, *args: Any, **kwargs: Any) -> None:
    absolute = _overlay.absolute(path)
    if absolute is None:
        call(path, *args, **kwargs)
        return
    has_original = _overlay.has_original(absolute)
    if not has_original or _exists(_overlay.top + absolute):
        call(_overlay.top + absolute, *args, **kwargs)
    if has_original:
        _overlay.removed.add(absolute)


def _remove_tree(call: Function, path: Any, *args: Any, **kwargs: Any) -> None:
    _remove(_rmtree, path, *args, **kwargs)


def _rename(call: Function, source: Any, target: Any, **kwargs: Any) -> None:
    absolute = _overlay.absolute(source)
    has_original = absolute is not None and _overlay.has_original(absolute)
    if absolute and has_original and _is_folder(absolute):
        # `shutil.move` then copies it.
        raise OSError(errno.EXDEV, "a dry run cannot rename a real folder", source)
    call(for_writing(source, keeps=True), for_writing(target), **kwargs)
    if absolute and has_original:
        _overlay.removed.add(absolute)


def _link(call: Function, source: Any, target: Any, **kwargs: Any) -> None:
    call(for_writing(source, keeps=True), for_writing(target), **kwargs)


def _layers(path: Any) -> tuple[str, str] | None:
    """A real folder and its copy, if the script has changed what is in it."""
    absolute = _overlay.absolute(path)
    if not absolute or not (_overlay.removed or _exists(_overlay.top + absolute)):
        return None
    is_real = _overlay.has_original(absolute) and _is_folder(absolute)
    return (absolute, for_writing(absolute)) if is_real else None


def _list(call: Function, path: Any = None) -> Any:
    path = "." if path is None else path
    if not (layers := _layers(path)):
        return call(for_reading(path))
    real, copy = layers
    kept = (name for name in _listdir(real) if os.path.join(real, name) not in _overlay.removed)
    return list({*kept, *_listdir(copy)})


class _Entries(contextlib.AbstractContextManager["_Entries"]):
    def __init__(self, entries: Iterator[os.DirEntry[str]]) -> None:
        self._entries = entries

    def __iter__(self) -> "_Entries":
        return self

    def __next__(self) -> os.DirEntry[str]:
        return next(self._entries)

    def close(self, *failure: object) -> None:
        pass

    __exit__ = close


def _scan(call: Function, path: Any = None) -> Any:
    path = "." if path is None else path
    if not (layers := _layers(path)):
        return call(for_reading(path))
    real, copy = layers
    entries = {entry.name: entry for entry in call(copy)}
    for entry in call(path):
        is_hidden = entry.name in entries and not entry.is_dir()
        if not is_hidden and os.path.join(real, entry.name) not in _overlay.removed:
            entries[entry.name] = entry
    return _Entries(iter(entries.values()))


_REPLACEMENTS: dict[str, Function] = {
    "open": _open_descriptor,
    "mkdir": lambda call, path, *a, **k: call(for_writing(path), *a, **k),
    "symlink": lambda call, source, target, *a, **k: call(source, for_writing(target), *a, **k),
    "link": _link,
    "remove": _remove,
    "unlink": _remove,
    "rmdir": _remove,
    "rename": _rename,
    "replace": _rename,
    "listdir": _list,
    "scandir": _scan,
}


def _divert_native_code() -> None:
    """The writers that ordinary scripts use, and that open files themselves."""

    @on_import("tokenizers")
    def _tokenizers(module: Any) -> None:
        @around(module.Tokenizer, "save")
        def _(save: Function, tokenizer: object, path: str, *args: Any, **kwargs: Any) -> Any:
            return save(tokenizer, for_writing(path), *args, **kwargs)

        read = module.Tokenizer.from_file
        module.Tokenizer.from_file = staticmethod(lambda path: read(for_reading(path)))

    @on_import("sqlite3.dbapi2")
    def _sqlite(module: Any) -> None:
        @around(module, "connect")
        def _(connect: Function, database: Any, *args: Any, **kwargs: Any) -> Any:
            is_file = database != ":memory:" and not kwargs.get("uri")
            return connect(
                for_writing(database, keeps=True) if is_file else database, *args, **kwargs
            )

    @on_import("pyarrow")
    def _arrow(module: Any) -> None:
        _divert(module, "memory_map", _open_file)


def _exists(path: str) -> bool:
    try:
        _lstat(path)
    except (OSError, ValueError):
        return False
    return True


def _is_folder(path: str) -> bool:
    try:
        _stat(path + os.sep)
    except (OSError, ValueError):
        return False
    return True
