"""One call of an operator, and the shapes that it gives."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from .private import Operator

_OVERWRITERS = {"copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_"}


class Call:
    __slots__ = ("args", "key", "kwargs", "operator", "tensors", "written")

    def __init__(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.operator, self.args, self.kwargs = operator, args, kwargs
        self.tensors: list[torch.Tensor] = []
        self.key = (operator, self._describe(args), *kwargs, self._describe(tuple(kwargs.values())))
        """Equal for calls that give equal shapes."""
        self.written = tensors_in(self.changed_arguments()) if operator.writes else []

    def changed_arguments(self) -> list[Any]:
        given: dict[int | str, Any] = dict(enumerate(self.args))
        return [
            given.get(at) if isinstance(at, int) else self.kwargs[at] for at in self.operator.writes
        ]

    def read(self) -> list[torch.Tensor]:
        """The tensors whose old values are still there, or matter, afterwards."""
        operator = self.operator
        has_out = any(isinstance(at, str) for at in operator.writes)
        if not self.written or not (has_out or operator.is_random or operator.name in _OVERWRITERS):
            return self.tensors
        read = self.tensors.copy()
        for tensor in self.written:
            if tensor.numel() * tensor.element_size() >= tensor.untyped_storage().nbytes():
                del read[next(at for at, other in enumerate(read) if other is tensor)]
        return read

    def on(self, device: str, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        """Makes the same call on another device."""
        kwargs = {name: map_tensors(convert, value) for name, value in self.kwargs.items()}
        if "device" in kwargs:
            kwargs.update(device=torch.device(device))
        if kwargs.get("pin_memory"):
            kwargs.update(pin_memory=False)
        args = with_tensors_for_numbers(self.operator, map_tensors(convert, self.args))
        return self.operator.call(*args, **kwargs)

    def _describe(self, values: Any) -> Hashable:
        parts: list[object] = []
        for value in values:
            kind = type(value)
            if kind is int or value is None:
                parts.append(value)
            elif isinstance(value, torch.Tensor):
                self.tensors.append(value)
                parts.append((value.shape, value.stride(), value.dtype))
            elif kind is list or kind is tuple:
                parts.append(self._describe(value))
            else:
                # 1, 1.0 and True are equal, and promote differently.
                parts.append(kind if isinstance(value, torch.Generator) else (kind, value))
        return tuple(parts)


def map_tensors(convert: Callable[[torch.Tensor], Any], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return convert(value)
    if isinstance(value, (list, tuple)):
        items = [map_tensors(convert, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def with_tensors_for_numbers(operator: Operator, args: Sequence[Any]) -> list[Any]:
    """In `x * 2`, torch passes the 2 as a tensor, and hands it to Python as a number again."""

    def as_tensor(number: Any) -> torch.Tensor:
        partner = next((arg for arg in args if isinstance(arg, torch.Tensor)), None)
        dtype = torch.result_type(number if partner is None else partner, number)
        # A tensor with no dimensions does not widen one that has some.
        if partner is not None and partner.dim() and dtype == partner.dtype != torch.bool:
            dtype = {int: torch.int64, float: torch.float64}.get(type(number), dtype)
        return torch.scalar_tensor(number, dtype=dtype, device="cpu")

    return [
        as_tensor(value) if takes_tensor and isinstance(value, (int, float, complex)) else value
        for value, takes_tensor in zip(args, operator.takes_tensor, strict=False)
    ]
