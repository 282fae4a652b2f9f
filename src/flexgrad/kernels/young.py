"""The CPU loop that corrects young entries. It runs after a step and is never traced."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .._torch import can_skip_dispatcher
from .native import bind, describe

_redo_young = bind("fg_redo_young", "TTTTTdii")


def redo_young_(
    tensors: tuple[Tensor, Tensor, Tensor],
    runs: Callable[[], Tensor],
    terms: np.ndarray,
    lr: float,
    root: bool,
) -> bool:
    """Add `lr * mean * (1 / d(0) - 1 / d(cohort))` to runs of the values.

    `tensors` is (values, mean, second). `d(c)` is `terms[0, c] * spread + terms[1, c]`, where
    `spread` is `second` or its root. Each row of `runs()` is an offset in memory, a count and a
    cohort; rows out of range are skipped. Returns False, and does nothing, unless the tensors
    are float32 on the CPU with one dense layout.
    """
    values = tensors[0]
    layout, size = (values.shape, values.stride(), torch.float32), values.numel()
    if not (
        0 < size < 2**31
        and all(
            can_skip_dispatcher(t) and (t.shape, t.stride(), t.dtype) == layout for t in tensors
        )
        and (values.is_contiguous() or _is_dense(values))
    ):
        return False
    stretches = runs().to("cpu", torch.int32).contiguous()
    table = torch.from_numpy(np.ascontiguousarray(terms.T, dtype=np.float32))
    if stretches.shape[1:] != (3,) or table.shape[1:] != (2,):
        return False
    if stretches.numel() and table.numel():
        vectors = (describe(t.as_strided((size,), (1,))) for t in tensors)
        _redo_young(
            *vectors, describe(stretches), describe(table), lr, root, torch.get_num_threads()
        )
    return True


def _is_dense(tensor: Tensor) -> bool:
    return tensor.permute(
        sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    ).is_contiguous()
