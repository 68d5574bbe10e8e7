"""The one walker of nested data: dicts, tuples, lists, dataclasses and their subclasses."""

import collections
import dataclasses
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

_NAMESPACE = "gpu_headroom"
_examined: set[type] = set()
_examining = threading.Lock()


def flatten(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], Any]:
    """The leaves, and an optree spec that has their `paths()` and can `unflatten` new ones."""
    import optree

    while True:
        found, spec = optree.tree_flatten(tree, is_leaf, none_is_leaf=True, namespace=_NAMESPACE)
        unknown = set(map(type, found)) - _examined
        if not unknown:
            return found, spec
        with _examining:
            for kind in unknown - _examined:
                _register(kind)
                _examined.add(kind)


def leaves(tree: Any) -> list[Any]:
    return flatten(tree)[0]


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    """The tree with each leaf changed, in new containers."""
    found, spec = flatten(tree)
    return spec.unflatten(map(change, found))


def describe(path: Iterable[object], whole: str) -> str:
    """A leaf's place as a user would write it, such as `output['logits']`."""
    return whole + "".join(f"[{step!r}]" for step in path)


def _register(kind: type) -> None:
    """Teaches optree a container that it takes for a leaf, such as a `BatchEncoding`."""
    import optree

    is_mapping = issubclass(kind, Mapping)
    if kind in (dict, collections.OrderedDict, collections.defaultdict):
        return
    if not (is_mapping or dataclasses.is_dataclass(kind)):
        return

    def take_apart(node: Any) -> Any:
        fields = dict(node) if is_mapping else _attributes(node)
        return list(fields.values()), tuple(fields), tuple(fields)

    def put_together(names: Any, values: Iterable[Any]) -> Any:
        return _build(kind, dict(zip(names, values, strict=True)))

    optree.register_pytree_node(kind, take_apart, put_together, namespace=_NAMESPACE)


def _attributes(node: Any) -> dict[str, Any]:
    declared = {field.name: getattr(node, field.name, None) for field in dataclasses.fields(node)}
    return declared | getattr(node, "__dict__", {})


def _build(kind: Any, fields: dict[Any, Any]) -> Any:
    if not issubclass(kind, Mapping):
        node = object.__new__(kind)
        for name, value in fields.items():
            object.__setattr__(node, name, value)
        return node
    if dataclasses.is_dataclass(kind):
        return kind(**fields)  # type: ignore[operator]
    # Any other mapping, such as the lazy batch of `datasets`, is a view of something else.
    return kind(fields) if issubclass(kind, dict | collections.UserDict) else fields
