"""Seeing through the two torch decorators that do not know about dicts or raw storage."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import once_differentiable


def _layer(function: Callable[..., Any], sample: Callable[..., Any]) -> Any:
    """The wrapper around `function` that comes from the same decorator as `sample`, if any."""

    def matches(layer: Any) -> bool:
        return getattr(layer, "__code__", None) is sample.__code__

    layer = inspect.unwrap(function, stop=matches)
    return layer if matches(layer) else None


def is_once_differentiable(backward: Callable[..., Any]) -> bool:
    return _layer(backward, once_differentiable(print)) is not None


def input_cast(forward: Callable[..., Any]) -> tuple[str, torch.dtype] | None:
    """The device type and dtype of a `torch.amp.custom_fwd` that casts the inputs."""
    layer = _layer(forward, torch.amp.custom_fwd(print, device_type="cpu"))
    if layer is None:
        return None
    options = inspect.getclosurevars(layer).nonlocals
    dtype = options["cast_inputs"]
    return None if dtype is None else (options["device_type"], dtype)
