"""Scores for a group's units: the lowest go first."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..resize.arguments import as_tensor
from ..tensor import plain
from . import dims
from .group import Group
from .record import Slot

Importance = str | Callable[[Group], Any]
NAMES = ("l1", "l2", "taylor")


class Scorer:
    def __init__(self, importance: Importance) -> None:
        if not callable(importance) and importance not in NAMES:
            raise ValueError(
                f"`importance` must be one of {NAMES} or a function of a group, not {importance!r}."
            )
        self.importance = importance
        self._margins: dict[Slot, tuple[np.ndarray, np.ndarray]] = {}

    def __call__(self, group: Group) -> np.ndarray:
        if callable(self.importance):
            given = as_tensor(self.importance(group), "the result of `importance`")
            scores = given.detach().to("cpu", torch.float64).numpy()
            if scores.shape != (group.size,):
                raise ValueError(
                    f"`importance` must return one score for each of the {group.size} units of "
                    f"{group.name}, but returned the shape {scores.shape}."
                )
        else:
            scores = self._built_in(group)
        if np.isnan(scores).any():
            raise ValueError(f"The importance of some units of {group.name} is NaN.")
        return scores

    def _built_in(self, group: Group) -> np.ndarray:
        """A score relative to the group's mean, so that groups can be compared."""
        uses = [use for use in group._structure.uses[group._atoms[0]] if use[0].is_parameter]
        if self.importance == "taylor":
            uses = [use for use in uses if use[0].tensor.grad is not None]
            if not uses:
                raise ValueError(
                    f'`importance="taylor"` needs gradients, and {group.name} has none. Call '
                    "backward() first, or put frozen layers in `ignore`."
                )
        scores = np.zeros(group.size)
        positions = functools.cache(group._positions)
        for slot, axis in uses:
            at = positions(dims.find(slot.span(axis)))
            scores += np.abs(self._sums(slot, axis)[at].sum(axis=1))
        scores = np.sqrt(scores) if self.importance == "l2" else scores
        return scores / (scores.mean() or 1)

    def _sums(self, slot: Slot, axis: int) -> np.ndarray:
        """For each entry along `slot.span(axis)`, the sum of its weights' terms."""
        if slot not in self._margins:
            with torch.no_grad():
                self._margins[slot] = self._sum_margins(slot)
        rows, rest = self._margins[slot]
        if axis == 0:
            return rows
        others = tuple(
            i for i in range(rest.ndim) if i != axis and (i or not slot.grouped or axis > 1)
        )
        return rest.sum(axis=others).ravel()

    def _sum_margins(self, slot: Slot) -> tuple[np.ndarray, np.ndarray]:
        """The sum of each row, and the sum over the rows of each group, in one pass."""
        weight = plain(slot.tensor.detach())
        grad = slot.tensor.grad.to_dense() if self.importance == "taylor" else None  # type: ignore[union-attr]
        dtype = torch.promote_types(weight.real.dtype, torch.float32)

        def terms(rows: slice) -> Tensor:
            part = weight[rows].abs() if weight.is_complex() else weight[rows].to(dtype)
            if grad is not None:
                return part * grad[rows].real
            return part.abs() if self.importance == "l1" else part * part

        if weight.ndim == 1:
            return terms(slice(None)).cpu().numpy(), np.empty(0)
        if slot.grouped:
            whole = terms(slice(None))
            groups = dims.size(slot.grouped) // weight.shape[1]
            rows, rest = whole.flatten(1).sum(1), whole.unflatten(0, (groups, -1)).sum(1)
            return rows.cpu().numpy(), rest.cpu().numpy()
        # Slices that stay in the cache spare a copy of every weight.
        step = max(2**19 // weight[0].numel(), 1) if weight.is_cpu else len(weight)
        parts = (terms(slice(start, start + step)) for start in range(0, len(weight), step))
        sums, total = [], weight.new_zeros(1, *weight.shape[1:], dtype=dtype)
        for part in parts:
            sums.append(part.flatten(1).sum(1))
            total += part.sum(0)
        return torch.cat(sums).cpu().numpy(), total.cpu().numpy()
