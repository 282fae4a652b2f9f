"""Adam and its kin count steps per parameter. After each step, this redoes young entries' part.

All of them move an entry by `-lr * exp_avg / (scale * spread + shift)`, where `spread` comes from
the second moment, and only the numbers `scale` and `shift` depend on the step count.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from .ages import AGES, Ages, any_along
from .states import Group, State

# Entries per piece on a CPU, so that a piece's temporaries stay in the cache.
_PIECE = 1 << 16


@dataclass
class _Piece:
    """Young entries that are corrected together: some positions along one dim."""

    dim: int
    rows: Tensor | range
    cohorts: Tensor | int  # Indices into the births, where 0 is the parameter's own.
    young: Tensor | None  # Which entries this piece corrects, if not all.


@dataclass
class _Plan:
    device: torch.device
    births: np.ndarray
    lookup: Tensor  # From a label to its index in `births`.
    pieces: list[_Piece] | None = None


def correct(algorithm: str, group: Group, param: Tensor, state: State) -> None:
    step, betas = int(state["step"]), [float(beta) for beta in group["betas"]]
    ages = state[AGES]
    if ages.plan is None or ages.plan.device != param.device:
        ages.plan = _plan(ages, param)
    plan = ages.plan
    dtype = torch.promote_types(param.real.dtype, torch.float32)
    terms = _terms(algorithm, step - plan.births, *betas, float(group["eps"]))
    if algorithm == "Adamax":
        second = state["exp_inf"]
    else:
        second = state["max_exp_avg_sq" if group.get("amsgrad") else "exp_avg_sq"]
    table = torch.from_numpy(terms).to(dtype).to(param.device)
    tensors = [param, state["exp_avg"], second]
    if algorithm == "SparseAdam":
        _correct_sparse(tensors, ages, table, float(group["lr"]))
    else:
        if plan.pieces is None:
            plan.pieces = list(_pieces(ages, param))
        for piece in plan.pieces:
            _correct_piece(tensors, piece, terms, table, float(group["lr"]), algorithm != "Adamax")
    # Once the corrections have faded below rounding, the entry is as old as any other.
    faded = max(betas) ** (step - plan.births[1:]) < torch.finfo(dtype).eps / 16
    if faded.any() or not len(faded):
        state[AGES] = ages.without(plan.births[1:][faded].tolist())
        if state[AGES] is None:
            del state[AGES]


def _terms(algorithm: str, age: np.ndarray, beta1: float, beta2: float, eps: float) -> np.ndarray:
    """`scale` and `shift` at each age."""
    age = np.maximum(age, 1)  # In case the user has wound the step count back.
    first, second = 1 - beta1**age, 1 - beta2**age
    if algorithm == "Adamax":
        return np.stack([first, 0 * first])
    scale = first / np.sqrt(second)
    if algorithm == "Adam":
        return np.stack([scale, first * eps])
    if algorithm == "SparseAdam":
        return np.stack([scale, scale * eps])
    limit = 2 / (1 - beta2) - 1
    rho = limit - 2 * age * beta2**age / second
    with np.errstate(all="ignore"):  # RAdam uses this only where rho > 5.
        scale /= np.sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
        return np.where(rho > 5, [scale, scale * eps], [0 * first, first])


def _correct_piece(
    tensors: list[Tensor], piece: _Piece, terms: np.ndarray, table: Tensor, lr: float, root: bool
) -> None:
    dim, rows, cohorts = piece.dim, piece.rows, piece.cohorts
    if isinstance(rows, range):
        parts = [tensor.narrow(dim, rows.start, len(rows)) for tensor in tensors]
    else:
        parts = [tensor.index_select(dim, rows) for tensor in tensors]
    extra = (1,) if parts[0].is_complex() else ()
    values, first, second = map(torch.view_as_real, parts) if extra else parts
    if piece.young is not None:
        first = first * piece.young.view(*piece.young.shape, *extra)
    spread = second.to(table.dtype).sqrt() if root else second.to(table.dtype)
    if isinstance(cohorts, int):
        scale, shift = table[:, cohorts]
    else:
        scale, shift = (
            t.index_select(0, cohorts.view(-1)).view(*cohorts.shape, *extra) for t in table
        )
    wide = values.to(table.dtype)
    wide.addcdiv_(first, torch.add(table[1, 0], spread, alpha=terms[0, 0]), value=lr)
    wide.addcdiv_(first, torch.addcmul(shift, spread, scale), value=-lr)
    if wide is not values:
        values.copy_(wide)
    if not isinstance(rows, range):
        tensors[0].index_copy_(dim, rows, parts[0])


def _correct_sparse(tensors: list[Tensor], ages: Ages, table: Tensor, lr: float) -> None:
    param = tensors[0]
    assert param.grad is not None
    where = tuple(param.grad.coalesce().indices())
    along = (labels.to(param.device) for labels in ages.labels.values())
    spans = [*param.shape[: len(where)], *[-1] * (param.ndim - len(where))]
    cohorts = ages.plan.lookup[reduce(torch.maximum, (a.expand(spans)[where] for a in along)).int()]
    young = any_along(cohorts > 0, 0)
    where, cohorts = tuple(index[young] for index in where), cohorts[young]
    first, spread = tensors[1][where] * (cohorts > 0), tensors[2][where].sqrt()
    scale, shift = table
    taken, owed = spread * scale[0] + shift[0], spread * scale[cohorts] + shift[cohorts]
    param[where] += (first / taken - first / owed) * lr


def _plan(ages: Ages, param: Tensor) -> _Plan:
    births = [0, *ages.cohorts()]
    lookup = torch.zeros(births[-1] + 1, dtype=torch.int32, device=param.device)
    lookup[births] = torch.arange(len(births), dtype=torch.int32, device=param.device)
    return _Plan(param.device, np.array(births, dtype=np.float64), lookup)


def _pieces(ages: Ages, param: Tensor) -> Iterator[_Piece]:
    earlier: list[int] = []
    for dim in sorted(ages.labels):
        all_rows = any_along(ages.labels[dim] > 0, dim).to(param.device)
        width = math.prod(param.shape[:dim] + param.shape[dim + 1 :])
        limit = max(_PIECE // max(width, 1), 1) if param.is_cpu and dim == 0 else 1 << 62
        for rows in all_rows.split(limit) if len(all_rows) and width else ():
            labels = ages.at(dim, rows)
            young = ages.at(dim, rows, [dim]) > 0
            if earlier:  # An entry that is young along several dims is corrected once.
                young = young & (ages.at(dim, rows, earlier) == 0)
            low, high = map(int, labels.aminmax())
            start, stop = int(rows[0]), int(rows[-1]) + 1
            yield _Piece(
                dim,
                range(start, stop) if stop - start == len(rows) else rows,
                int(ages.plan.lookup[low])
                if low == high
                else ages.plan.lookup[labels.int()].contiguous(),
                None if young.all() else young,
            )
        earlier.append(dim)
