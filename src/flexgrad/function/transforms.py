"""Custom functions under `torch.func`, which needs a stock Function in `setup_context` style."""

from typing import Any

import torch
from torch import Tensor

from ..tensor import FlexTensor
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


def _lend_constants(call: Call) -> None:
    """Put raw storage in the place of flex tensors, which these transforms cannot follow."""
    definition = call.definition
    for index, tensor in enumerate(call.tensors):
        inner = torch.func.debug_unwrap(tensor)
        if (
            isinstance(inner, FlexTensor)
            and storage.arrives_raw(call, index, inner)
            and (inner is not tensor or tensor.requires_grad)
        ):
            name = call.name_of_tensor(index)
            raise RuntimeError(
                f"`{definition.name}` takes `{name}` as raw storage, which `torch.func` can "
                "neither differentiate nor batch. Close over `t.detach()`, or use `backward()`."
            )
    storage.unpack_values(call)
    call.tensors, _ = storage.lend(call)


def run(call: Call) -> Any:
    definition = call.definition
    if definition.takes_ctx:
        raise RuntimeError(
            f"To run under `torch.func`, `{definition.name}` must define `setup_context`, and its "
            "`forward` must not take `ctx`."
        )
    _lend_constants(call)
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
    return call.finish(node.apply(call, *call.tensors))
