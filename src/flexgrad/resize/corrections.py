"""Adam and its kin count steps per parameter. After each step, this takes back what young
entries were given at the parameter's age, and gives them what is due at their own.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..kernels.young import redo_young_
from .ages import AGES, Ages
from .formulas import FORMULAS, has_faded, nadam_momentum
from .pieces import Piece, Plan
from .states import Group, State


def values_before(algorithm: str, group: Group, param: Tensor, state: State) -> list[Tensor] | None:
    """The young values, if the step is about to mix them into a gradient that `correct` needs."""
    decays = group.get("weight_decay") and not group.get("decoupled_weight_decay")
    if not (decays and algorithm in ("Adagrad", "NAdam")):
        return None
    return [piece.read(param).clone() for piece in _plan(state, param).pieces]


def correct(
    algorithm: str, group: Group, param: Tensor, state: State, before: list[Tensor] | None
) -> None:
    plan, formula, gradient = _plan(state, param), FORMULAS[algorithm], param.grad
    assert gradient is not None
    age = np.maximum(int(state["step"]) - plan.births, 1)  # A user may wind the count back.
    extra = [_nadam_products(group, state, plan, age)] if algorithm == "NAdam" else []
    dtype = torch.promote_types(param.real.dtype, torch.float32)
    terms = np.stack(formula.terms(group, age, *extra))
    mean: Any = state[formula.mean] if formula.mean else None
    second = state["max_exp_avg_sq" if group.get("amsgrad") else formula.second]
    lr = float(group["lr"])
    native = mean is not None and len(terms) == 2 and not gradient.is_sparse
    if not (
        native and redo_young_((param, mean, second), lambda: plan.runs, terms, lr, formula.root)
    ):
        table = torch.from_numpy(terms).to(dtype).to(param.device)
        gradient = gradient.coalesce() if gradient.is_sparse else gradient
        pieces = [plan.sparse_piece(gradient.indices())] if gradient.is_sparse else plan.pieces
        for number, piece in enumerate(pieces):
            slope = None
            if len(terms) > 2:
                slope = piece.read(gradient)
                slope = -slope if group["maximize"] else slope
                slope = slope.add(before[number], alpha=group["weight_decay"]) if before else slope
            _correct_piece(piece, table, lr, formula.root, param, mean, second, slope)
    faded = has_faded(algorithm, group, age[1:], torch.finfo(dtype).eps)
    if faded.any() or not len(faded):
        state[AGES] = state[AGES].without(plan.births[1:][faded].astype(int).tolist())
        if state[AGES] is None:
            del state[AGES]


def _plan(state: State, param: Tensor) -> Plan:
    ages = state[AGES]
    if ages.plan is None or (ages.plan.device, ages.plan.strides) != (param.device, param.stride()):
        ages.plan = Plan(ages.labels, param)
    return ages.plan


def _nadam_products(group: Group, state: State, plan: Plan, age: np.ndarray) -> np.ndarray:
    ages, labels = state[AGES], plan.births[1:].astype(int).tolist()
    products = nadam_momentum(group, age[1:]) * [ages.scalars.get(label, 1.0) for label in labels]
    state[AGES] = Ages(ages.labels, dict(zip(labels, products.tolist(), strict=True)), plan)
    return np.concatenate([[float(state["mu_product"])], products])


def _correct_piece(
    piece: Piece,
    terms: Tensor,
    lr: float,
    root: bool,
    param: Tensor,
    first: Tensor | None,
    second: Tensor,
    slope: Tensor | None,
) -> None:
    def real(tensor: Tensor) -> Tensor:
        return torch.view_as_real(tensor) if param.is_complex() else tensor

    def per_entry(tensor: Tensor) -> Tensor:
        return tensor[..., None] if param.is_complex() else tensor

    values = piece.read(param)
    spread = real(piece.read(second)).to(terms.dtype)
    spread = spread.sqrt() if root else spread
    mean = terms.new_zeros(()) if first is None else real(piece.read(first))
    if isinstance(piece.cohorts, int):
        own = terms[:, piece.cohorts].unbind()
    else:
        flat, shape = piece.cohorts.flatten(), piece.cohorts.shape
        own = tuple(per_entry(term.index_select(0, flat).view(shape)) for term in terms)
    wide = real(values).to(terms.dtype)
    for rate, (scale, shift, *gain) in ((lr, terms[:, 0].unbind()), (-lr, own)):
        top = mean if slope is None else torch.addcmul(mean, real(slope).to(wide.dtype), gain[0])
        if piece.young is not None:
            top = top * per_entry(piece.young)
        wide.addcdiv_(top, (spread * scale).add_(shift), value=rate)
    if wide.dtype != real(values).dtype:
        real(values).copy_(wide)
    piece.write(param, values)
