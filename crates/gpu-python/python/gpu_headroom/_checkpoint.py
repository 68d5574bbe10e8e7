"""A job's finished results on disk, so that after a kill it goes on where it was.

The file is an SQLite database. Each batch is one transaction, so a kill leaves whole batches.
"""

import hashlib
import io
import os
import pickle
import sqlite3
import sys
from pathlib import Path
from typing import Any

from gpu_headroom._columns import is_array, is_tensor, library
from gpu_headroom._state import Randomness

_APPLICATION = int.from_bytes(b"hdrm", "big")
_VERSION = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE results (item INTEGER PRIMARY KEY, digest BLOB NOT NULL, result BLOB NOT NULL);
CREATE TABLE randomness (only INTEGER PRIMARY KEY, state BLOB NOT NULL);
PRAGMA application_id = {_APPLICATION};
PRAGMA user_version = {_VERSION};
COMMIT;
"""


class CheckpointError(RuntimeError):
    """The checkpoint holds the work of other items, is in use, or is no checkpoint."""


class Checkpoint:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path, "results.sqlite") if Path(path).is_dir() else Path(path)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._digests: dict[int, bytes] = {}
        self._database = sqlite3.connect(self._path, timeout=0, check_same_thread=False)
        try:
            self._open()
        except (sqlite3.Error, CheckpointError) as error:
            self.close()
            raise CheckpointError(f"cannot use {self._path} as a checkpoint: {error}") from error

    def _open(self) -> None:
        # The lock is kept until the end, so a second job on the same file is refused.
        self._database.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT;")
        if not self._value("SELECT count(*) FROM sqlite_master"):
            self._database.executescript(_SCHEMA)
        if self._value("PRAGMA application_id") != _APPLICATION:
            raise CheckpointError("it is another program's database")
        if (version := self._value("PRAGMA user_version")) != _VERSION:
            raise CheckpointError(f"it has version {version}, and this release reads {_VERSION}")
        self._end: int = self._value("SELECT coalesce(max(item) + 1, 0) FROM results")
        if state := self._value("SELECT max(state) FROM randomness"):
            Randomness(pickle.loads(state)).restore()

    def close(self) -> None:
        self._database.close()

    def look_up(self, index: int, item: Any) -> list[Any]:
        """The item's stored result, as a list of one or none."""
        digest = _digest(item)
        query = "SELECT digest, result FROM results WHERE item = ?"
        stored = self._database.execute(query, (index,)).fetchone() if index < self._end else None
        if stored is None:
            self._digests[index] = digest
            return []
        if stored[0] != digest:
            raise self._other_items(f"item {index} is not the one that it has a result for")
        return [pickle.loads(stored[1])]

    def check_total(self, total: int) -> None:
        if total < self._end:
            raise self._other_items(f"it has a result for item {self._end - 1}, of {total} items")

    def save(self, indices: list[int], results: list[Any]) -> None:
        pairs = zip(indices, results, strict=True)
        rows = [(index, self._digests.pop(index), pickle.dumps(it)) for index, it in pairs]
        with self._database:
            self._database.executemany("INSERT INTO results VALUES (?, ?, ?)", rows)
            state = pickle.dumps(Randomness().states)
            self._database.execute("REPLACE INTO randomness VALUES (0, ?)", (state,))

    def _value(self, query: str) -> Any:
        return self._database.execute(query).fetchone()[0]

    def _other_items(self, why: str) -> CheckpointError:
        return CheckpointError(f"{self._path} holds the work of other items: {why}")


class _Canonical(pickle.Pickler):
    """Equal items give equal bytes, whatever memory they share and however sets are hashed."""

    def persistent_id(self, value: Any) -> object:
        if isinstance(value, set | frozenset):
            return sorted(map(_digest, value))
        if is_tensor(value):
            flat = value.detach().cpu().to_dense().reshape(-1).contiguous()
            content = flat.view(sys.modules["torch"].uint8).numpy()
        elif library(value) == "numpy" and is_array(value) and value.dtype != object:
            content = value.tobytes()
        elif hasattr(value, "iloc") and not isinstance(value, type):
            return value.to_dict()
        else:
            return None
        return str(value.dtype), tuple(value.shape), hashlib.blake2b(content).digest()


def _digest(item: Any) -> bytes:
    pickler = _Canonical(written := io.BytesIO(), protocol=4)
    pickler.fast = True
    try:
        pickler.dump(item)
    except Exception as error:
        raise CheckpointError(f"an item must be picklable to be recognised: {error}") from error
    return hashlib.blake2b(written.getbuffer(), digest_size=16).digest()
