"""Custom functions under `torch.compile`, which traces the same checks and reductions.

Dynamo's `ctx` has a fixed `needs_input_grad` and few methods, so the user gets a stand-in.
"""

from typing import Any

import torch
from torch import Tensor

from .._torch import never_compiled
from ..tensor import FlexTensor
from . import storage
from .call import Call
from .gradients import run_backward
from .nests import specs_in

_settle_outside_graph = never_compiled(storage.settle_outputs)


def _needed(call: Call) -> list[bool]:
    return [spec.requires_grad for _, spec in specs_in(call.outline)]


class Context:
    def __init__(self, call: Call) -> None:
        self.needs_input_grad = call.needs_input_grad(_needed(call))
        self.spec = call.spec
        self.to_save: tuple[Any, ...] = ()
        self.saved_tensors: tuple[Any, ...] = ()
        self.dirty_tensors: tuple[Tensor, ...] = ()
        self.non_differentiable: tuple[Tensor, ...] = ()

    def save_for_backward(self, *tensors: Any) -> None:
        self.to_save = tensors

    def mark_dirty(self, *tensors: Tensor) -> None:
        self.dirty_tensors = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self.non_differentiable = tensors

    def save_for_forward(self, *tensors: Any) -> None:
        """Compiled graphs have no forward mode."""

    def set_materialize_grads(self, value: bool) -> None:
        """Compiled graphs always pass zeros for an unused output."""


def _forward(call: Call, user: Context, values: tuple[Any, ...]) -> tuple[Tensor, ...]:
    outputs = call.forward(user, values)
    for output in outputs:
        marked = any(output is tensor for tensor in user.non_differentiable + user.dirty_tensors)
        if isinstance(output, FlexTensor) or (storage.is_integer(output) and not marked):
            return _settle_outside_graph(call, user, outputs)
    return outputs


class Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        user = Context(call)
        outputs = _forward(call, user, call.arguments(tensors))
        ctx.save_for_backward(*user.to_save)
        if user.dirty_tensors:
            ctx.mark_dirty(*user.dirty_tensors)
        if user.non_differentiable:
            ctx.mark_non_differentiable(*user.non_differentiable)
        user.to_save = user.dirty_tensors = user.non_differentiable = ()
        ctx.call, ctx.user = call, user
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        # A new object, since dynamo lets backward change nothing that forward made.
        user = Context(ctx.call)
        for name, value in vars(ctx.user).items():
            setattr(user, name, value)
        user.saved_tensors = ctx.saved_tensors
        return None, *run_backward(ctx.call, user, _needed(ctx.call), grads)


def run(call: Call) -> Any:
    if torch.is_grad_enabled() and any(_needed(call)):
        return call.finish(Compiled.apply(call, *call.tensors))
    user = Context(call)
    with torch.no_grad():
        return call.finish(_forward(call, user, call.values))
