"""Adam and its kin count steps per parameter. After each step, this takes back what young
entries were given at the parameter's age, and gives them what is due at their own.
"""

import numpy as np
import torch
from torch import Tensor

from .ages import AGES, Ages
from .formulas import FORMULAS, Formula, has_faded, nadam_momentum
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
    terms = torch.from_numpy(np.stack(formula.terms(group, age, *extra))).to(dtype).to(param.device)
    if gradient.is_sparse:
        gradient = gradient.coalesce()
        pieces = [plan.sparse_piece(gradient.indices())]
    else:
        pieces = plan.pieces
    for number, piece in enumerate(pieces):
        slope = None
        if len(terms) > 2:
            slope = piece.read(gradient.to_dense())
            slope = -slope if group["maximize"] else slope
            slope = slope.add(before[number], alpha=group["weight_decay"]) if before else slope
        _correct_piece(piece, formula, terms, group, param, state, slope)
    faded = has_faded(algorithm, group, age[1:], torch.finfo(dtype).eps)
    if faded.any() or not len(faded):
        state[AGES] = state[AGES].without(plan.births[1:][faded].astype(int).tolist())
        if state[AGES] is None:
            del state[AGES]


def _plan(state: State, param: Tensor) -> Plan:
    ages = state[AGES]
    if ages.plan is None or ages.plan.device != param.device:
        ages.plan = Plan(ages.labels, param)
    return ages.plan


def _nadam_products(group: Group, state: State, plan: Plan, age: np.ndarray) -> np.ndarray:
    ages, labels = state[AGES], plan.births[1:].astype(int).tolist()
    products = nadam_momentum(group, age[1:]) * [ages.scalars.get(label, 1.0) for label in labels]
    state[AGES] = Ages(ages.labels, dict(zip(labels, products.tolist(), strict=True)), plan)
    return np.concatenate([[float(state["mu_product"])], products])


def _correct_piece(
    piece: Piece,
    formula: Formula,
    terms: Tensor,
    group: Group,
    param: Tensor,
    state: State,
    slope: Tensor | None,
) -> None:
    def real(tensor: Tensor) -> Tensor:
        return torch.view_as_real(tensor) if param.is_complex() else tensor

    def per_entry(tensor: Tensor) -> Tensor:
        return tensor[..., None] if param.is_complex() else tensor

    values = piece.read(param)
    second = state["max_exp_avg_sq" if group.get("amsgrad") else formula.second]
    spread = real(piece.read(second)).to(terms.dtype)
    spread = spread.sqrt() if formula.root else spread
    mean = real(piece.read(state[formula.mean])) if formula.mean else terms.new_zeros(())
    if isinstance(piece.cohorts, int):
        own = terms[:, piece.cohorts].unbind()
    else:
        flat, shape = piece.cohorts.flatten(), piece.cohorts.shape
        own = tuple(per_entry(term.index_select(0, flat).view(shape)) for term in terms)
    wide, lr = real(values).to(terms.dtype), float(group["lr"])
    for rate, (scale, shift, *gain) in ((lr, terms[:, 0].unbind()), (-lr, own)):
        top = mean if slope is None else torch.addcmul(mean, real(slope).to(wide.dtype), gain[0])
        if piece.young is not None:
            top = top * per_entry(piece.young)
        wide.addcdiv_(top, (spread * scale).add_(shift), value=rate)
    if wide.dtype != real(values).dtype:
        real(values).copy_(wide)
    piece.write(param, values)
