"""Unpacking for ops that have no rule, and the switch that reports it."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from .._torch import tree_map_only
from .base import FlexTensor

_MODES = ("allow", "warn", "error")
_LIBRARY_FOLDERS = (
    f"{Path(__file__).parents[1]}{os.sep}",
    f"{Path(torch.__file__).parent}{os.sep}",
)
_mode = ContextVar("flexgrad_fallback", default="allow")


@contextmanager
def fallback(mode: str) -> Iterator[None]:
    """Say what happens when an op with no rule unpacks a tensor: "allow", "warn" or "error"."""
    if mode not in _MODES:
        raise ValueError(f"`mode` must be one of {_MODES}, not {mode!r}.")
    token = _mode.set(mode)
    try:
        yield
    finally:
        _mode.reset(token)


def _user_stack_level() -> int:
    frame: FrameType | None = sys._getframe(1)
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
        frame, level = frame.f_back, level + 1
    return level


def unpack_for(op_name: str, value: Any) -> Any:
    """Unpack a flex tensor on behalf of an op, and report it; return anything else as it is."""
    if not isinstance(value, FlexTensor):
        return value
    value._check_exact(op_name)
    mode = _mode.get()
    if mode != "allow":
        message = (
            f"`{op_name}` has no rule for {type(value).__name__}, so it unpacks the "
            f"{tuple(value.shape)} values to floats. Call `.unpack()` first if that is intended."
        )
        if mode == "error":
            raise RuntimeError(message)
        warnings.warn(message, stacklevel=_user_stack_level())
    if torch.is_inference_mode_enabled():
        # Callers watch the copy's version for lost writes, and inference tensors have none.
        with torch.inference_mode(False), torch.no_grad():
            return value.unpack()
    return value.unpack()


def unpack_arguments(
    op_name: str, arguments: Any, unpacked: dict[int, Tensor] | None = None
) -> tuple[Any, dict[int, Tensor]]:
    """Unpack every flex tensor in a nest of arguments once. Also return the copies, by `id`."""
    copies = {} if unpacked is None else unpacked

    def copy_of(tensor: FlexTensor) -> Tensor:
        if id(tensor) not in copies:
            copies[id(tensor)] = unpack_for(op_name, tensor)
        return copies[id(tensor)]

    return tree_map_only(FlexTensor, copy_of, arguments), copies
