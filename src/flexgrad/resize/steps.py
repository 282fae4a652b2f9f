"""The hooks around `optimizer.step`: refuse stale state, and give young entries their own age."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import _torch
from . import averages, census, corrections, shadows
from .ages import AGES, STALE
from .formulas import CORRECTED
from .optimizers import stale_error
from .states import Group, algorithm

# What each `step` call in progress keeps for its end. A subclass's call nests its base's.
_pending: weakref.WeakKeyDictionary[Optimizer, list[dict[Tensor, Any]]] = (
    weakref.WeakKeyDictionary()
)


def _inspect(optimizer: Optimizer) -> None:
    young = False
    for param, state in getattr(optimizer, "state", {}).items():
        if isinstance(state, dict):
            if STALE in state and any(param is p for _, p in _parameters(optimizer)):
                raise stale_error(optimizer, param)
            young = young or AGES in state
    if young and not _wraps_another(optimizer):
        # Set at every step, to stay inside any hook that the user has added since.
        corrected = algorithm(optimizer) in CORRECTED
        _torch.hook_just_before_step(optimizer, _keep_values if corrected else _step_shadows)
        _torch.hook_just_after_step(optimizer, _correct if corrected else _adopt_shadows)


def _catch_up(optimizer: Optimizer) -> None:
    """Redo what ran before a step, whose closure has now made an edit."""
    if algorithm(optimizer) in CORRECTED:
        _keep_values(optimizer, (), {})
        _torch.hook_just_after_step(optimizer, _correct)


def _wraps_another(optimizer: Optimizer) -> bool:
    inner = (value for value in vars(optimizer).values() if isinstance(value, Optimizer))
    return any(other.state is optimizer.state for other in inner)


def _parameters(optimizer: Optimizer) -> Iterator[tuple[Group, Tensor]]:
    return ((group, param) for group in optimizer.param_groups for param in group["params"])


def _young(optimizer: Optimizer) -> list[tuple[Group, Tensor]]:
    """The parameters with young entries, unless the step is to do nothing."""
    young = {
        id(p) for p, state in optimizer.state.items() if isinstance(state, dict) and AGES in state
    }
    # GradScaler calls a fused optimizer even for a step that it skips.
    if not young or getattr(optimizer, "found_inf", None):
        return []
    return [(group, param) for group, param in _parameters(optimizer) if id(param) in young]


def _corrector(name: str) -> Any:
    return averages if name == "ASGD" else corrections


@_torch.never_compiled
def _keep_values(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    name = algorithm(optimizer)
    remember = _corrector(name).remember
    with torch.no_grad():
        kept = {
            param: (group, remember(name, group, param, optimizer.state[param]))
            for group, param in _young(optimizer)
        }
    _pending[optimizer] = [kept]


@_torch.never_compiled
def _correct(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    name = algorithm(optimizer)
    correct, shared = _corrector(name).correct, dict[Any, Any]()
    with torch.no_grad():
        for param, (group, before) in _pending.pop(optimizer, [{}])[0].items():
            if param.grad is not None:
                correct(name, group, param, optimizer.state[param], before, shared)


@_torch.never_compiled
def _step_shadows(optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    stepped: dict[Tensor, list[shadows.Shadow]] = {}
    _pending.setdefault(optimizer, []).append(stepped)
    closure = args[1] if len(args) > 1 else kwargs.get("closure")

    def step() -> None:
        with torch.no_grad():
            for group, param in _young(optimizer):
                if param.grad is not None:
                    stepped[param] = shadows.step_shadows(optimizer, group, param)

    if not callable(closure):
        step()
        return None

    def closure_then_step(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)  # The gradients exist only now.
        step()
        return loss

    if len(args) > 1:
        return (args[0], closure_then_step, *args[2:]), kwargs
    return args, kwargs | {"closure": closure_then_step}


@_torch.never_compiled
def _adopt_shadows(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    with torch.no_grad():
        for param, stepped in _pending[optimizer].pop().items():
            if AGES in optimizer.state[param]:
                shadows.adopt(optimizer, param, stepped)


census.before_step.append(_inspect)
census.edited_amid_step.append(_catch_up)
