"""The CPU loops that correct young entries. They run after a step and are never traced.

Each row of `runs()` is an offset in memory, a count and a cohort; rows out of range are skipped.
`terms` has a column for each cohort, and its first describes the step that was taken. A loop
returns False, and does nothing, unless its tensors are float32 on the CPU with one dense layout.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from .._torch import can_skip_dispatcher
from .native import bind, describe

_redo_young = bind("fg_redo_young", "TTTTlTTldiii")
_redo_averaged = bind("fg_redo_averaged", "TTTlTTli")


def redo_young_(
    tensors: Sequence[Tensor], runs: Callable[[], Tensor], terms: np.ndarray, lr: float, root: bool
) -> bool:
    """Add `lr * (move(0) - move(cohort))` to runs of the values.

    `tensors` is (values, mean, second, gradient) and `terms` has the rows (scale, shift, gain);
    both may lack the last. A move is `(mean + gain * gradient) / (scale * spread + shift)`, where
    `spread` is `second` or its root.
    """
    values, mean, second, *gradient = tensors
    table = np.zeros((terms.shape[1], 3), np.float32)
    table[:, : len(terms)] = terms.T
    operands = (values, mean, second, gradient[0] if gradient else None)
    return _redo(_redo_young, operands, runs, table, lr, root, bool(gradient))


def redo_averaged_(
    tensors: tuple[Tensor, Tensor, Tensor], runs: Callable[[], Tensor], terms: np.ndarray
) -> bool:
    """`tensors` is (values, average, gradient), and `terms` has the rows (a, b, c, mu).

    The values become `new = values + a * values + b * gradient`, and their average
    `c * (average - mu[0] * values) + mu * new`.
    """
    return len(terms) == 4 and _redo(_redo_averaged, tensors, runs, terms.T.astype(np.float32))


def _redo(
    loop: Callable[..., None],
    operands: Sequence[Tensor | None],
    runs: Callable[[], Tensor],
    table: np.ndarray,
    *options: float,
) -> bool:
    values, *others = tensors = [tensor for tensor in operands if tensor is not None]
    layout, size = (values.shape, values.stride()), values.numel()
    if not (
        0 < size < 2**31
        and all(t.dtype == torch.float32 and can_skip_dispatcher(t) for t in tensors)
        and all((t.shape, t.stride()) == layout for t in others)
        and (values.is_contiguous() or _is_dense(values))
    ):
        return False
    stretches = runs()
    if stretches.shape[1:] != (3,):
        return False
    if stretches.numel() and len(table):
        stretches = stretches.to("cpu", torch.int32).contiguous()
        first = describe(values)
        memory = (first if t is None else describe(t) for t in operands[1:])
        where = size, describe(stretches), table.tobytes(), len(table)
        loop(first, *memory, *where, *options, torch.get_num_threads())
    return True


def _is_dense(tensor: Tensor) -> bool:
    return tensor.permute(
        sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    ).is_contiguous()
