"""What a user can ask of a `Batcher`."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Literal

Lengths = Iterable[float] | Callable[[Any], float]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The manual's page on `Batcher` has the meaning of each."""

    lengths: Lengths | None = None
    key: Callable[[Any], Hashable] | None = None
    sort: bool = True
    min_size: int = 1
    max_size: int | None = None
    multiple_of: int = 1
    sizes: Sequence[int] = ()
    pad: bool = False
    pad_value: float | None = None
    on_error: Literal["find", "raise", "skip"] = "find"
    max_skipped: int | None = None
    on_skip: Callable[[int, BaseException], object] | None = None
    restore: bool = True
    patience: float | None = None
    device: object = None
    meter: Callable[[], int] | None = None
    setup: Callable[[], Any] | None = None
    prepare: Callable[[Any], Any] | None = None
    progress: bool | None = None
    isolate: bool = False
    time_limit: float | None = None
    queue_limit: int = 16_384

    def __post_init__(self) -> None:
        for name in ("min_size", "max_size", "multiple_of", "queue_limit"):
            if (count := getattr(self, name)) is not None and count < 1:
                raise ValueError(f"{name} must be at least 1")
        object.__setattr__(self, "sizes", tuple(self.sizes))
        object.__setattr__(self, "device", None if self.device is None else str(self.device))

    @property
    def device_name(self) -> str | None:
        return None if self.device is None else str(self.device)
