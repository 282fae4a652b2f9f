"""Scores for a group's units: the lowest go first."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..resize.arguments import as_tensor
from ..tensor import plain
from .group import Group, entries_first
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
        for slot, axis in uses:
            sums = self._sums(slot, axis).to("cpu", torch.float64).numpy()
            scores += np.abs(sums[group._positions(slot.span(axis))].sum(axis=1))
        scores = np.sqrt(scores) if self.importance == "l2" else scores
        return scores / (scores.mean() or 1)

    @torch.no_grad()
    def _sums(self, slot: Slot, axis: int) -> Tensor:
        """For each entry along the axis, the sum of its weights' terms."""
        weight, grad = plain(slot.tensor.detach()), slot.tensor.grad
        dtype = torch.promote_types(weight.real.dtype, torch.float32)
        grad = grad.to_dense() if self.importance == "taylor" and grad is not None else None
        if axis == 1 and slot.grouped:
            weight, grad = (t if t is None else entries_first(slot, 1, t) for t in (weight, grad))  # type: ignore[assignment]
            axis = 0
        # Slices small enough to stay in the cache spare a copy of every weight.
        rows = len(weight) if not weight.is_cpu else max(2**17 // weight[0].numel(), 1)
        sums = []
        for start in range(0, len(weight), rows):
            part = weight[start : start + rows]
            part = (part.abs() if part.is_complex() else part).to(dtype)
            if grad is not None:
                terms = part * grad[start : start + rows]
            else:
                terms = part.abs() if self.importance == "l1" else part * part
            if axis:
                terms = terms.sum(0).movedim(axis - 1, 0)
            sums.append(terms.reshape(len(terms), -1).sum(1))
        return torch.stack(sums).sum(0) if axis else torch.cat(sums)
