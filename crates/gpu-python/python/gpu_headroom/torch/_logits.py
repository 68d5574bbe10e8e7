"""Logits that are never all there: the head and its cross-entropy run on a few tokens at a time."""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gpu_headroom._rows import leaves, map_leaves
from gpu_headroom.torch._patches import patched
from gpu_headroom.torch._recompute import recomputed

# What may be done to each token's logits by themselves, given no other tensor.
_POINTWISE = frozenset(
    {"float", "double", "to", "type", "tanh", "sigmoid", "clamp", "neg", "clone"}
    | {"add", "sub", "mul", "div", "truediv", "radd", "rmul"}
)
_ALONG_CLASSES = frozenset({"softmax", "log_softmax"})
_REDUCING_CLASSES = frozenset({"argmax", "logsumexp", "sum", "mean", "amax"})
# A chunk has about as many logits as the head has weights, which its gradient takes anyway.
_FEWEST_TOKENS, _MOST_TOKENS = 64, 1024


class Logits:
    """Stands for `project(hidden)`. Whatever it cannot do by chunks, it does on the real thing.

    With `is_transposed` the classes are dimension 1, as `cross_entropy` wants them.
    """

    def __init__(
        self,
        hidden: Tensor,
        project: Callable[[Tensor], Tensor],
        head: nn.Module,
        is_transposed: bool = False,
    ) -> None:
        self.hidden, self.project, self.head = hidden, project, head
        self.is_transposed = is_transposed

    @staticmethod
    def join(parts: Sequence["Logits"]) -> "Logits":
        return parts[0]._with(hidden=torch.cat([part.hidden for part in parts]))

    def dense(self) -> Tensor:
        logits = self.project(self.hidden)
        return logits.movedim(-1, 1) if self.is_transposed else logits

    @property
    def shape(self) -> torch.Size:
        tokens, classes = list(self.hidden.shape[:-1]), self._empty().shape[-1]
        tokens.insert(1 if self.is_transposed else len(tokens), classes)
        return torch.Size(tokens)

    @property
    def ndim(self) -> int:
        return self.hidden.ndim

    @property
    def dtype(self) -> torch.dtype:
        return self._empty().dtype

    @property
    def device(self) -> torch.device:
        return self._empty().device

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> int:
        return math.prod(self.shape)

    def contiguous(self) -> "Logits":
        return self

    def detach(self) -> "Logits":
        return self._then(Tensor.detach)._with(hidden=self.hidden.detach())

    def __len__(self) -> int:
        return len(self.hidden)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(Tensor, name):
            raise AttributeError(name)
        if not callable(method := getattr(Tensor, name)):
            return getattr(self.dense(), name)
        if name.endswith("_"):
            raise NotImplementedError(f"logits in chunks cannot be changed in place by {name}")
        return partial(self._apply, method)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if args and isinstance(args[0], Logits):
            return args[0]._apply(func, *args[1:], **(kwargs or {}))
        return func(*made_dense(args), **made_dense(kwargs or {}))

    def _apply(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        name = func.__name__.strip("_")
        result: Any = None
        if func in (F.cross_entropy, F.nll_loss):
            result = self._loss(func, *args, **kwargs)
        elif name in ("transpose", "permute") and not kwargs:
            result = self._transposed(func, args)
        elif not self.is_transposed:
            result = self._by_token(func, name, args, kwargs)
        if result is None:
            return func(self.dense(), *made_dense(args), **made_dense(kwargs))
        return result

    def _by_token(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        is_last = kwargs.get("dim", args[0] if args else None)
        is_last = type(is_last) is int and is_last in (-1, self.ndim - 1)
        others = {key: value for key, value in kwargs.items() if key != "dim"}
        if name in _POINTWISE and not any(getattr(x, "ndim", 0) for x in leaves((args, kwargs))):
            return self._then(lambda logits: func(logits, *args, **kwargs))
        if name in _ALONG_CLASSES and is_last:
            return self._then(lambda logits: func(logits, -1, *args[1:], **others))
        if name in _REDUCING_CLASSES and is_last:
            return self._map(lambda logits: func(logits, -1, *args[1:], **others))
        if name == "gather" and is_last:
            index = kwargs["index"] if "index" in kwargs else args[1]
            if index.shape[:-1] == self.hidden.shape[:-1]:
                return self._map(lambda logits, at: logits.gather(-1, at), index.flatten(0, -2))
        if name in ("view", "reshape", "flatten"):
            shape = func(torch.empty(self.shape, device="meta"), *args, **kwargs).shape
            if len(shape) > 1 and shape[-1] == self.shape[-1]:
                hidden = self.hidden.reshape(*shape[:-1], self.hidden.shape[-1])
                return self._with(hidden=hidden)
        if name == "getitem" and self._keeps_classes(args[0]):
            return self._with(hidden=self.hidden[args[0]])
        return None

    def _keeps_classes(self, index: Any) -> bool:
        parts = index if isinstance(index, tuple) else (index,)
        if isinstance(parts[-1], slice) and parts[-1] == slice(None):
            return sum(type(part) is int for part in parts) < self.ndim - 1
        used = sum(part.ndim if getattr(part, "dtype", None) is torch.bool else 1 for part in parts)
        is_open = not any(part is Ellipsis or type(part) is int for part in parts)
        return is_open and used < self.ndim

    def _transposed(self, func: Any, args: Any) -> "Logits | None":
        sizes = list(range(2, 2 + self.ndim))
        moved = list(func(torch.empty(sizes, device="meta"), *args).shape)
        is_for_loss = not self.is_transposed and moved == [sizes[0], sizes[-1], *sizes[1:-1]]
        return self._with(is_transposed=True) if is_for_loss else None

    def _loss(self, func: Any, *args: Any, **kwargs: Any) -> Tensor | None:
        bound = inspect.signature(func).bind(self, *args, **kwargs)
        options = {name: value for name, value in bound.arguments.items() if name != "input"}
        target, reduction = options.pop("target"), options.pop("reduction", "mean")
        has_classes_second = self.is_transposed or self.ndim == 2
        if not has_classes_second or target.is_floating_point():
            return None
        losses = self._map(partial(func, reduction="none", **options), target.flatten())
        if reduction != "mean":
            return losses if reduction == "none" else losses.sum()
        counted = target != options.get("ignore_index", -100)
        weight = options.get("weight")
        count: Tensor = counted.sum() if weight is None else weight[target[counted]].sum()
        return losses.sum() / count

    def _map(self, reduce: Callable[..., Tensor], *columns: Tensor) -> Tensor:
        """`reduce` of each chunk of the logits and of `columns`, which have a row a token."""
        hidden = self.hidden.flatten(0, -2)
        size = min(max(hidden.shape[1] // 2, _FEWEST_TOKENS), _MOST_TOKENS, len(hidden) // 2 + 1)

        def run(chunk: Tensor, *rest: Tensor) -> Tensor:
            return reduce(self.project(chunk), *rest)

        chunks = zip(*(column.split(size) for column in (hidden, *columns)), strict=True)  # type: ignore[no-untyped-call]
        joined = torch.cat([recomputed(self.head, run, *chunk) for chunk in chunks])
        return joined.reshape(*self.hidden.shape[:-1], *joined.shape[1:])

    def _then(self, change: Callable[[Tensor], Tensor]) -> "Logits":
        project, change = self.project, _under_present_autocast(change, self.hidden)
        return self._with(project=lambda hidden: change(project(hidden)))

    def _with(self, **changes: Any) -> "Logits":
        return Logits(**{**vars(self), **changes})

    def _empty(self) -> Tensor:
        return self.project(self.hidden.new_empty(0, self.hidden.shape[-1]))


def _forward_operator(name: str) -> None:
    method = getattr(Tensor, name)
    setattr(Logits, name, lambda self, *args: self._apply(method, *args))


for _name in ("add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "neg", "getitem", "pow"):
    _forward_operator(f"__{_name}__")


def made_dense(tree: Any) -> Any:
    if not any(isinstance(leaf, Logits) for leaf in leaves(tree)):
        return tree
    return map_leaves(lambda leaf: leaf.dense() if isinstance(leaf, Logits) else leaf, tree)


def find_head(model: nn.Module, blocks: Sequence[nn.Module]) -> nn.Module | None:
    """The widest projection outside the blocks, or else the embedding that serves as one."""
    inner = {module for block in blocks for module in block.modules()}
    head, widest = None, 0.0
    for module in model.modules():
        if module not in inner:
            # An adapter lists its own width, and comes before the layer that it wraps.
            if isinstance(width := getattr(module, "out_features", None), int):
                inner.update(module.modules())
            else:
                width = module.num_embeddings - 0.5 if isinstance(module, nn.Embedding) else 0
            if width and width >= widest:
                head, widest = module, width
    return head


def chunking(head: nn.Module) -> contextlib.AbstractContextManager[Any]:
    if isinstance(head, nn.Embedding):
        return _TiedHead(head)
    return _chunking_calls(head)


@contextlib.contextmanager
def _chunking_calls(head: nn.Module) -> Iterator[None]:
    forward = head.forward

    def defer(hidden: Tensor) -> Any:
        if hidden.ndim < 2:
            return forward(hidden)
        return Logits(hidden, _under_present_autocast(forward, hidden), head)

    with patched(head, "forward", defer):
        yield


class _TiedHead(TorchFunctionMode):
    """Defers `F.linear(hidden, embedding.weight)` and `hidden @ embedding.weight.T`."""

    def __init__(self, embedding: nn.Embedding) -> None:
        self._embedding, self._is_projecting = embedding, False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, weight = kwargs or {}, self._embedding.weight
        is_product = func is F.linear or getattr(func, "__name__", "").strip("_") == "matmul"
        if is_product and len(args) > 1 and args[0].ndim > 1 and not self._is_projecting:
            is_head = args[1] is weight or getattr(args[1], "_base", None) is weight
            if is_head and args[1].numel() == weight.numel():

                def project(hidden: Tensor) -> Any:
                    with patched(self, "_is_projecting", True):
                        return func(hidden, *args[1:], **kwargs)

                return Logits(args[0], _under_present_autocast(project, args[0]), self._embedding)
        return func(*args, **kwargs)


def _under_present_autocast(
    function: Callable[[Tensor], Tensor], like: Tensor
) -> Callable[[Tensor], Tensor]:
    kind = like.device.type
    dtype, is_enabled = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    def call(tensor: Tensor) -> Tensor:
        # With no cache, each chunk's gradient is added up at the weight's own precision.
        with torch.autocast(kind, dtype, is_enabled, cache_enabled=False):
            return function(tensor)

    return call
