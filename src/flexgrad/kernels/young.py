"""The CPU loops that give young entries their own age. They are never traced.

Each row of `runs()` is an offset in memory, a count and a cohort, in order of offset. `terms` has
a column for each cohort, and its first is that of the old entries. A loop does nothing, and
returns False or None, unless its tensors are float32 on the CPU with one dense layout.
"""

import struct
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._torch import can_skip_dispatcher
from .native import _library, bind, describe

_redo_young = bind("fg_redo_young", "TTTTTlTTlddii")
_redo_averaged = bind("fg_redo_averaged", "TTTlTTli")
_copy_young = bind("fg_copy_young", "TTlTTli")
_step_young = bind("fg_step_young", "TTTTTlTTliTli")
_CAN_STEP = bool(_library.fg_can_step_young())

Runs = Callable[[], Tensor]


class Rule(IntEnum):
    """A whole step. The constants of each start with the gradient's sign and its weight decay."""

    ADAM = 0  # Then the share of the value that is kept, 1 - beta1, beta2, 1 - beta2 and eps.
    AMSGRAD = 1
    ADAGRAD = 2  # Then eps.
    ASGD = 3
    ASGD_FOREACH = 4  # Then lambd.
    QUOTIENT = 5  # Then eps. Only the last move of a step, on (values, numerator, spread).


def can_step(tensors: Sequence[Any]) -> bool:
    """Whether `step_` takes these tensors, and any others that elementwise ops make of them."""
    return _CAN_STEP and all(isinstance(t, Tensor) for t in tensors) and _fit(tensors)


def step_(
    rule: Rule,
    tensors: Sequence[Any],
    runs: Tensor,
    terms: Any,
    constants: Sequence[float],
    lanes: int,
) -> None:
    """Step (values, gradient, *states) in one pass.

    The entries past the last multiple of `lanes` round as in torch's scalar loop.
    """
    count = 2 + {Rule.ADAM: 2, Rule.AMSGRAD: 3}.get(rule, 1)
    memory = (
        _CAN_STEP and len(tensors) == count and _memory([*tensors, None, None][:5], lambda: runs)
    )
    numbers = struct.pack("7f", *constants, *[0] * (7 - len(constants)))
    if not _run(_step_young, memory, terms, rule, numbers, tensors[0].numel() % max(lanes, 1)):
        raise RuntimeError("A parameter or its state changed its layout during `step`.")
    torch.autograd.graph.increment_version([tensors[0], *tensors[2:]])


def redo_young_(
    tensors: Sequence[Tensor | None],
    runs: Runs,
    terms: np.ndarray,
    lr: float,
    root: bool,
    before: Tensor | None = None,
    decay: float = 0,
) -> bool:
    """Add `lr * (move(0) - move(cohort))` to runs of the values.

    `tensors` is (values, mean, second, gradient), of which the mean or the gradient may be None,
    and `terms` has the rows (scale, shift) or (scale, shift, gain). A move is
    `(mean + gain * (gradient + decay * before)) / (scale * spread + shift)`, where `spread` is
    `second` or its root.
    """
    memory = tensors[2] is not None and _memory([*tensors, before], runs)
    return _run(_redo_young, memory, terms, lr, decay, root)


def redo_averaged_(tensors: tuple[Tensor, Tensor, Tensor], runs: Runs, terms: np.ndarray) -> bool:
    """`tensors` is (values, average, gradient), and `terms` has the rows (a, b, c, mu).

    The values become `new = values + a * values + b * gradient`, and their average
    `c * (average - mu[0] * values) + mu * new`.
    """
    return _run(_redo_averaged, _memory(tensors, runs), terms)


def copy_runs(values: Tensor, runs: Runs, cohorts: int) -> Tensor | None:
    """A tensor that is set only within the runs, so that its other pages are never touched."""
    if not _fit([values]):
        return None
    copy = torch.empty_like(values)
    return copy if _run(_copy_young, _memory([copy, values], runs), [[0] * cohorts]) else None


def _memory(operands: Sequence[Tensor | None], runs: Runs) -> list[Any] | None:
    """A loop's first arguments, which end with the runs."""
    values = operands[0]
    if values is None or not _fit([tensor for tensor in operands if tensor is not None]):
        return None
    stretches = runs()
    if stretches.shape[1:] != (3,):
        return None
    stretches = stretches.to("cpu", torch.int32).contiguous()
    return [*(None if t is None else describe(t) for t in operands), values.numel(), stretches]


def _run(loop: Callable[..., None], memory: Any, terms: Any, *options: Any) -> bool:
    if not (memory and len(terms[0])):
        return False
    table = np.zeros((4, len(terms[0])), np.float32)
    table[: len(terms)] = terms
    where = describe(memory[-1]), table.tobytes("F"), table.shape[1]
    loop(*memory[:-1], *where, *options, torch.get_num_threads())
    return True


def _fit(tensors: Sequence[Tensor]) -> bool:
    values, *others = tensors
    if not all(
        t.dtype == torch.float32 and not t.is_sparse and can_skip_dispatcher(t) for t in tensors
    ):
        return False
    shape = values.shape
    if not (0 < values.numel() < 2**31 and all(t.shape == shape for t in others)):
        return False
    if values.is_contiguous():
        return all(t.is_contiguous() for t in others)
    return _is_dense(values) and all(_strides(t) == _strides(values) for t in others)


def _strides(tensor: Tensor) -> list[int]:
    return [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def _is_dense(tensor: Tensor) -> bool:
    return tensor.permute(
        sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    ).is_contiguous()
