"""How a flex tensor prints: its values, and what is really stored."""

from typing import Any

import torch

from .._torch import format_values, is_symbolic


def show(tensor: Any) -> str:
    opening = f"{type(tensor).__name__}("
    if is_symbolic(tensor._root()._storage()[0]):  # the compiler's logs ask for this
        return f"{opening}shape={tuple(tensor.shape)})"
    whole = tensor._resolved()
    parts = [f"shape={tuple(tensor.shape)}"]
    for name, stored in zip(whole.stored, whole._storage(), strict=True):
        parts.append(f"{name}={str(stored.dtype).removeprefix('torch.')}{list(stored.shape)}")
    parts.append(f"nbytes={whole.nbytes}")
    if tensor.dtype != torch.float32:
        parts.append(f"dtype={tensor.dtype}")
    if tensor.device.type != "cpu":
        parts.append(f"device='{tensor.device}'")
    if tensor.grad_fn is not None:
        parts.append(f"grad_fn=<{type(tensor.grad_fn).__name__}>")
    elif tensor.requires_grad:
        parts.append("requires_grad=True")
    shown = None if tensor.is_meta else tensor._shown_values()
    if shown is not None:
        values = format_values(shown, len(opening))
        opening += values + (",\n" + " " * len(opening) if len(values) > 24 else ", ")
    return opening + ", ".join(parts) + ")"
