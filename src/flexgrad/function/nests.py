"""Tensors inside lists, tuples and dicts.

The outline of a value has a `Spec` for each tensor, a list, tuple or dict for each container that
leads to one, and `None` for everything else. It keeps no tensor alive.
"""

import copy
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from .._torch import without_function_rules
from ..tensor import FlexTensor

CONTAINERS = (list, tuple, dict)


class Spec:
    """A tensor argument as it was passed. `shape` and `dtype` are those of its gradient."""

    __slots__ = ("device", "dtype", "requires_grad", "shape", "type")

    def __init__(self, tensor: Tensor) -> None:
        self.type = type(tensor)
        self.shape: Any = None if tensor.is_nested else tensor.shape
        self.dtype = tensor.dtype
        self.device = tensor.device
        self.requires_grad = tensor.requires_grad

    def __repr__(self) -> str:
        return f"Spec({self.type.__name__}, shape={tuple(self.shape or ())}, dtype={self.dtype})"


def outline_of(value: Any, tensors: list[Tensor]) -> Any:
    """Return the outline of `value`, and append its tensors to `tensors`."""
    if isinstance(value, Tensor):
        tensors.append(value)
        if isinstance(value, FlexTensor):
            with without_function_rules():
                return Spec(value)
        return Spec(value)
    if not isinstance(value, CONTAINERS):
        return None
    before = len(tensors)
    outline: Any
    if isinstance(value, dict):
        outline = {key: outline_of(item, tensors) for key, item in value.items()}
    else:
        outline = [outline_of(item, tensors) for item in value]
        outline = outline if isinstance(value, list) else tuple(outline)
    return outline if len(tensors) > before or len(outline) == 0 else None


def children(container: Any) -> list[tuple[Any, Any]]:
    return list(container.items() if isinstance(container, dict) else enumerate(container))


def specs_in(outline: Any, path: str = "") -> list[tuple[str, Spec]]:
    """Each tensor of an outline in order, with the indexing that leads to it."""
    if outline is None:
        return []
    if isinstance(outline, Spec):
        return [(path, outline)]
    return [pair for key, item in children(outline) for pair in specs_in(item, f"{path}[{key!r}]")]


def count_tensors(outline: Any) -> int:
    return 1 if isinstance(outline, Spec) else len(specs_in(outline))


def arrange(outline: Any, leaves: Iterator[Any]) -> Any:
    """The outline with a leaf in each tensor's place."""
    if outline is None:
        return None
    if isinstance(outline, Spec):
        return next(leaves)
    if isinstance(outline, dict):
        return {key: arrange(item, leaves) for key, item in outline.items()}
    items = [arrange(item, leaves) for item in outline]
    return items if isinstance(outline, list) else tuple(items)


def substitute(value: Any, outline: Any, leaves: Iterator[Any]) -> Any:
    """`value` with a leaf in each tensor's place. An unchanged container is not copied."""
    if outline is None:
        return value
    if isinstance(outline, Spec):
        return next(leaves)
    items = {key: substitute(value[key], item, leaves) for key, item in children(outline)}
    if all(item is value[key] for key, item in items.items()):
        return value
    if type(value) in CONTAINERS:
        return items if isinstance(value, dict) else type(value)(items.values())
    if isinstance(value, tuple):
        fields = list(items.values())
        return type(value)(*fields) if hasattr(value, "_fields") else type(value)(fields)
    twin = copy.copy(value)
    for key, item in items.items():
        twin[key] = item
    return twin
