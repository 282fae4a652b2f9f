"""Bop, the binary optimizer of Helwegen et al. (2019)."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from .. import kernels
from ..tensor import Packed
from .parameters import listed, wrong_optimizer


class Bop(Optimizer):
    """Flip a bit once the running mean of its gradient has pushed against it for long enough.

    Each step does `m = (1 - lr) * m + lr * grad`, and flips where `m * w > threshold`, with `w`
    read as -1 or +1. There is no float copy of the weights.
    """

    def __init__(self, params: ParamsT, lr: float = 1e-3, threshold: float = 1e-7) -> None:
        super().__init__(listed("Bop", params), {"lr": lr, "threshold": threshold})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        for parameter in group["params"]:
            if not isinstance(parameter, Packed):
                raise TypeError(wrong_optimizer("Bop", parameter))
        if not 0 <= group["lr"] <= 1:
            raise ValueError(f"`lr` is a mixing rate and must be from 0 to 1, not {group['lr']}.")
        if not group["threshold"] >= 0:
            raise ValueError(f"`threshold` must be 0 or more, not {group['threshold']}.")
        self.param_groups.append(group)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, float(group["lr"]), float(group["threshold"]))
        return loss

    def _update(self, parameter: Packed, lr: float, threshold: float) -> None:
        state = self.state[parameter]
        if "moment" not in state:
            state["moment"] = torch.zeros_like(parameter, dtype=torch.float32)
        assert parameter.grad is not None
        # A parameter that is a view has no words of its own, so a copy is stepped and written back.
        whole = parameter._compact()
        moment, grad = (
            torch.atleast_1d(tensor).movedim(whole.packed_dim, -1)
            for tensor in (state["moment"], parameter.grad.to_dense().float())
        )
        kernels.bop_step_(whole.raw, whole._length(), moment, grad, lr, threshold)
        if whole is not parameter:
            parameter.copy_(whole)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved = [index for group in state_dict["param_groups"] for index in group["params"]]
        parameters = [p for group in self.param_groups for p in group["params"]]
        states = {
            parameter: state_dict["state"][index]
            for index, parameter in zip(saved, parameters, strict=False)
            if state_dict["state"].get(index)
        }
        for parameter, state in states.items():
            if "moment" not in state or state["moment"].shape != parameter.shape:
                raise ValueError(
                    f"`state_dict` has no Bop moment that fits the {parameter._describe()}. "
                    "Load it into a model of the sizes that it was saved from."
                )
        super().load_state_dict(state_dict)
        # The stock load rounds state to the parameter's dtype, which may be half.
        for parameter, state in states.items():
            self.state[parameter]["moment"] = state["moment"].to(parameter.device, copy=True)
