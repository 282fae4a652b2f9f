"""Custom functions under `torch.func`, which needs a stock Function in `setup_context` style."""

from typing import Any

import torch
from torch import Tensor

from ..tensor.transforms import as_one_step, flex_inside, revealed
from . import eager, storage
from .call import Call
from .nests import arrange, children, count_tensors, specs_in


def _forward(call: Call, *tensors: Tensor) -> tuple[Tensor, ...]:
    return call.record(call.invoke(call.definition.function.forward, (), call.arguments(tensors)))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], outputs: tuple[Tensor, ...]) -> None:
    call, *tensors = inputs
    eager.attach(ctx, call)
    call.definition.function.setup_context(ctx, call.arguments(tensors), call.result_with(outputs))
    constant = ctx.non_differentiable or ()
    for output in outputs if any(ctx.needs_input_grad) else ():
        if storage.is_integer(output) and not any(output is marked for marked in constant):
            raise RuntimeError(
                f"`{call.definition.name}` returns a {output.dtype} tensor, which cannot carry a "
                "gradient under `torch.func`. Return floats, or call `ctx.mark_non_differentiable`."
            )


def _flat_dims(outline: Any, dims: Any) -> list[Any]:
    """One batch dim for each tensor. A single dim stands for every tensor below it."""
    if outline is None or not isinstance(dims, (list, tuple, dict)):
        return [dims] * count_tensors(outline)
    return [dim for key, item in children(outline) for dim in _flat_dims(item, dims[key])]


def _vmap(info: Any, in_dims: tuple[Any, ...], call: Call, *tensors: Tensor) -> Any:
    dims = arrange(call.outline, iter(in_dims[1:]))
    answer = call.invoke(call.definition.function.vmap, (info, dims), call.arguments(tensors))
    if not (isinstance(answer, tuple) and len(answer) == 2):
        raise RuntimeError(f"`{call.definition.name}.vmap` must return `(output, out_dims)`.")
    outputs = call.record(answer[0])
    out_dims = _flat_dims(call.result_outline, answer[1])
    for (_, spec), dim in zip(specs_in(call.result_outline), out_dims, strict=True):
        if dim is not None:  # a transform further in sees the outputs without this batch dim
            dim %= len(spec.shape)
            spec.shape = spec.shape[:dim] + spec.shape[dim + 1 :]
    return outputs, tuple(out_dims)


def run(call: Call, args: Any, kwargs: dict[str, Any]) -> Any:
    definition = call.definition
    if any(flex_inside(tensor) is not None for tensor in call.tensors):
        return as_one_step(definition.function.apply, args, kwargs, f"{definition.name}.apply")
    if definition.takes_ctx:
        raise RuntimeError(
            f"To run under `torch.func`, `{definition.name}` must define `setup_context`, and its "
            "`forward` must not take `ctx`."
        )
    members = {
        "forward": staticmethod(_forward),
        "setup_context": staticmethod(_setup_context),
        "backward": staticmethod(eager.backward),
        "jvp": staticmethod(eager.jvp),
        "generate_vmap_rule": definition.function.generate_vmap_rule,
    }
    if definition.defines_vmap:
        members["vmap"] = staticmethod(_vmap)
    node: Any = type(definition.name, (torch.autograd.Function,), members)
    return call.finish([revealed(output) for output in node.apply(call, *call.tensors)])
