"""How a step's scalars follow from its rows.

A loss or a metric is some arithmetic on a few terms, each a sum or a mean over rows. While a slice
runs, `Recorder` notes the terms and the arithmetic. The whole batch's value is then the same
arithmetic on the merged terms, whether it is a mean over tokens, a ratio or a perplexity.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gpu_headroom._rows import leaves, map_leaves

Scalar = Tensor | float
Kind = Literal["sum", "mean", "max", "min", "opaque"]

_KINDS: dict[str, Kind] = {
    "sum": "sum",
    "count_nonzero": "sum",
    "mean": "mean",
    "max": "max",
    "amax": "max",
    "min": "min",
    "amin": "min",
}


# The nodes are no dataclasses, which the walker of nested data would take apart.
class Term:
    """A reduction of `size` values, or an `opaque` scalar whose making was not seen.

    A mean divided by `count`. `energy` is the sum of the values' squares.
    """

    def __init__(
        self,
        kind: Kind,
        value: Scalar,
        count: Scalar = 1,
        size: int = 0,
        energy: float | None = None,
    ) -> None:
        self.kind, self.value, self.count, self.size, self.energy = kind, value, count, size, energy

    @property
    def requires_grad(self) -> bool:
        return isinstance(self.value, Tensor) and self.value.requires_grad


class _Operation:
    def __init__(
        self, function: Callable[..., Any], arguments: Any, options: Any, requires_grad: bool
    ) -> None:
        self.function, self.arguments, self.options = function, arguments, options
        self.requires_grad = requires_grad


@dataclass
class Formula:
    """Some scalars, as operations on `terms`. Two with the same `shape` differ only in those."""

    results: list[Term | _Operation]
    terms: list[Term] = field(default_factory=list)
    operations: list[_Operation] = field(default_factory=list)
    shape: tuple[Any, ...] = ()

    def __post_init__(self) -> None:
        places: dict[Term | _Operation, int] = {}
        shape: list[Any] = []

        def place(node: Term | _Operation) -> int:
            if node not in places:
                if isinstance(node, Term):
                    self.terms.append(node)
                    shape.append(node.kind)
                else:
                    operands = tuple(map(place, _operands(node)))
                    self.operations.append(node)
                    shape.append((node.function.__name__, operands))
                places[node] = len(places)
            return places[node]

        results = tuple(map(place, self.results))
        self.shape = (*shape, results)

    def evaluate(self, values: Sequence[Scalar]) -> list[Scalar]:
        """The results, if the terms had these values."""
        known: dict[Term | _Operation, Any] = dict(zip(self.terms, values, strict=True))

        def look_up(node: Any) -> Any:
            value = known[node] if isinstance(node, Term | _Operation) else node
            # The operation may work in place.
            return value.clone() if isinstance(value, Tensor) else value

        for operation in self.operations:
            arguments = map_leaves(look_up, operation.arguments)
            known[operation] = operation.function(*arguments, **operation.options)
        return [known[result] for result in self.results]

    def slopes(self, values: Sequence[Scalar]) -> list[float]:
        """The first result's derivative by each term, if the terms had these values."""
        with torch.enable_grad():
            inputs = [
                torch.as_tensor(value).detach().double().requires_grad_()
                if term.requires_grad
                else value
                for term, value in zip(self.terms, values, strict=True)
            ]
            result = self.evaluate(inputs)[0]
            if isinstance(result, Tensor) and result.requires_grad:
                result.backward()  # type: ignore[no-untyped-call]
        gradients = (getattr(value, "grad", None) for value in inputs)
        return [0.0 if gradient is None else float(gradient) for gradient in gradients]

    def divides_a_sum_by_a_number(self) -> bool:
        """As in `losses.sum() / len(rows)`, where only a second size can tell what it counts."""
        pairs = (_operands(op) for op in self.operations if "div" in op.function.__name__)
        return any(
            getattr(pair[0], "kind", None) == "sum"
            and isinstance(getattr(pair[-1], "value", None), int | float)
            for pair in pairs
        )


class Recorder(TorchFunctionMode):
    """Notes how each scalar is made. With `measures`, terms get their `energy` too."""

    def __init__(self, measures: bool = False) -> None:
        self._measures = measures
        # A scalar is kept, so that its identity is not given to another.
        self._made: dict[int, tuple[Any, Term | _Operation]] = {}
        self.is_coarse = False

    def formula(self, scalars: Sequence[Scalar]) -> Formula:
        return Formula([self._node(scalar) for scalar in scalars])

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        arguments = self._as_nodes(args, kwargs)
        result = func(*args, **kwargs)
        node: Term | _Operation | None = None
        if isinstance(result, Tensor):
            self.is_coarse |= result.is_floating_point() and result.dtype.itemsize < 4
            if arguments is not None and (result.ndim == 0 or name == "stack"):
                node = _Operation(func, arguments, kwargs, result.requires_grad)
            elif result.ndim == 0:
                node = self._reduction(func, args, kwargs, result)
        elif arguments is not None and isinstance(result, float):
            node = _Operation(func, arguments, kwargs, False)
        if node is not None:
            self._made[id(result)] = result, node
        return result

    def _as_nodes(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The arguments as nodes, if the call is arithmetic on scalars."""
        first = args[0] if args else None
        if isinstance(first, Tensor) and not self._is_scalar(first):
            return None
        operands = [leaf for leaf in leaves(args) if hasattr(leaf, "ndim")]
        if not operands or not all(map(self._is_scalar, operands)):
            return None
        if any(isinstance(option, Tensor) for option in kwargs.values()):
            return None

        def as_node(leaf: Any) -> Any:
            return self._node(leaf) if isinstance(leaf, Tensor) or is_scalar(leaf) else leaf

        return map_leaves(as_node, args)

    def _is_scalar(self, operand: Any) -> bool:
        return operand.ndim == 0 or id(operand) in self._made

    def _node(self, scalar: Any) -> Term | _Operation:
        if not isinstance(scalar, Tensor):
            return self._made[id(scalar)][1] if id(scalar) in self._made else Term("opaque", scalar)
        _, node = self._made.get(id(scalar), (None, None))
        # What a custom autograd function did inside says nothing about its gradient.
        if node is None or (scalar.requires_grad and not node.requires_grad):
            node = Term("opaque", scalar.clone())
            self._made[id(scalar)] = scalar, node
        return node

    def _reduction(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Tensor
    ) -> Term | None:
        if not args or not hasattr(args[0], "numel"):
            return None
        reduced, count = args[0], args[0].numel()
        kind = _KINDS.get(func.__name__)
        if kind is None and getattr(func, "__module__", None) == F.__name__:
            kind, count = _as_loss(func, args, kwargs, count)
        if kind is None:
            return None
        if kind == "mean" and isinstance(count, Tensor) and count == 0:
            # As much NaN as the mean of nothing, but its gradient is not.
            result = func(*args, **{**kwargs, "reduction": "sum"}) + math.nan
        energy = _energy(reduced) if self._measures and isinstance(reduced, Tensor) else None
        # A copy, since the result may yet be changed in place.
        return Term(kind, result.clone(), count, reduced.numel(), energy)


def is_scalar(leaf: Any) -> bool:
    if isinstance(leaf, Tensor):
        return leaf.ndim == 0
    return isinstance(leaf, int | float) and not isinstance(leaf, bool)


def _operands(operation: _Operation) -> list[Term | _Operation]:
    return [leaf for leaf in leaves(operation.arguments) if isinstance(leaf, Term | _Operation)]


def _as_loss(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], size: int
) -> tuple[Kind | None, Scalar]:
    """How one of `torch.nn.functional`'s losses reduces, and what its mean divides by."""
    bound = inspect.signature(func).bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    if given.get("reduction") in (None, "sum"):
        return given.get("reduction"), size
    target, weight = given.get("target"), given.get("weight")
    if "ignore_index" not in given or target is None or target.is_floating_point():
        return "mean", size
    counted = target != (-100 if given["ignore_index"] is None else given["ignore_index"])
    return "mean", counted.sum() if weight is None else weight[target[counted]].sum()


def _energy(values: Tensor) -> float:
    values = values.detach() if values.is_floating_point() else values.float()
    # Row by row, which needs no copy and keeps the rounding small.
    return float(torch.linalg.vector_norm(values, dim=-1).cpu().double().square().sum())
