"""Names what keeps objects alive, as in `test_model.CACHE[…].weight`."""

import collections
import gc
import itertools
import sys
from collections.abc import Iterable, Mapping
from types import CellType, FrameType, ModuleType

from gpu_headroom.pytest_plugin._census import Block

_UNREACHED = "native code or a running thread"
# Each object that was reached, by id, with the one that led to it.
_Trail = dict[int, tuple[object, object]]


def name_holders(blocks: Mapping[Block, list[object]], suspects: Iterable[object]) -> list[str]:
    """The holders, the largest first. The test's module and instance, `suspects`, come first."""
    modules = [module for module in list(sys.modules.values()) if type(module) is ModuleType]
    # A way through another module's globals would be that module's to answer for.
    trail: _Trail = {id(it): (it, None) for module in modules for it in (module, vars(module))}
    wanted: dict[int, list[Block]] = {}
    for block, owners in blocks.items():
        for owner in owners:
            wanted.setdefault(id(owner), []).append(block)
    found: dict[Block, object] = {}
    for roots in ([it for it in suspects if hasattr(it, "__dict__")], modules):
        for root in roots:
            trail[id(root)], trail[id(vars(root))] = (root, None), (vars(root), root)
        waiting = collections.deque[object](map(vars, roots))
        while waiting and len(found) < len(blocks):
            parent = waiting.popleft()
            for child in gc.get_referents(parent):
                if id(child) not in trail and _may_lead_on(child, wanted):
                    trail[id(child)] = (child, parent)
                    waiting.append(child)
            for block in wanted.get(id(parent), ()):
                found.setdefault(block, parent)
    sizes = collections.Counter[str]()
    for block in blocks:
        name = _spell(found[block], trail) if block in found else _UNREACHED
        sizes[name + (", with its autograd graph" if block.has_graph else "")] += block.size
    if any(block.has_graph for block in found):
        del sizes[_UNREACHED]
    return [name for name, _ in sizes.most_common()]


def _may_lead_on(child: object, wanted: Mapping[int, object]) -> bool:
    return gc.is_tracked(child) or type(child) in (dict, tuple) or id(child) in wanted


def _spell(target: object, trail: _Trail) -> str:
    way = [target]
    while (parent := trail[id(way[-1])][1]) is not None:
        way.append(parent)
    name = way[-1].__name__ if isinstance(way[-1], ModuleType) else "self"
    is_namespace = False
    for parent, child in itertools.pairwise(reversed(way)):
        attributes = _attributes(parent)
        if child is attributes or (issubclass(type(parent), type) and type(child) is dict):
            is_namespace = True
            continue
        if isinstance(parent, dict) and isinstance(key := _key(parent.items(), child), str):
            name += f".{key}" if is_namespace else f"[{key[:40]!r}]"
        elif isinstance(parent, dict | list | tuple | set | collections.deque):
            name += "[…]"
        elif key := _key(attributes.items(), child):
            name += f".{key}"
        elif isinstance(parent, FrameType):
            name += f"<a local of {parent.f_code.co_name}>"
        elif isinstance(parent, CellType):
            name += "<closure>"
        is_namespace = False
    return name


def _attributes(holder: object) -> Mapping[object, object]:
    try:
        attributes: Mapping[object, object] = object.__getattribute__(holder, "__dict__")
    except AttributeError:
        return {}
    return attributes


def _key(items: Iterable[tuple[object, object]], child: object) -> object:
    return next((key for key, value in items if value is child), None)
