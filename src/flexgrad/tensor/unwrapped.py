"""Running a call beneath every `torch.func` transform, where flex tensors are themselves again.

The gradient comes from running the call once more under ordinary autograd, so it is the eager one.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from .. import _torch

Tensors = tuple[Tensor, ...]


class Step(NamedTuple):
    name: str
    # Takes the tensors, and whether its results will be differentiated.
    compute: Callable[[Sequence[Tensor], bool], Tensors]
    needs_grad: tuple[bool, ...]
    elementwise: bool

    def pullback(self, grads: Sequence[Tensor]) -> "Step":
        """The step from this one's tensors and its results' gradients to the needed gradients."""
        count = len(self.needs_grad)

        def compute(tensors: Sequence[Tensor], differentiated: bool) -> Tensors:
            results = zip(self.compute(tensors[:count], True), tensors[count:], strict=True)
            pairs = [(result, grad) for result, grad in results if result.requires_grad]
            inputs = [t for t, needed in zip(tensors, self.needs_grad, strict=False) if needed]
            if not pairs:
                return tuple(map(torch.zeros_like, inputs))
            outputs, seeds = zip(*pairs, strict=True)
            return torch.autograd.grad(
                outputs, inputs, seeds, create_graph=differentiated, materialize_grads=True
            )

        needs_grad = (*self.needs_grad, *(grad.is_floating_point() for grad in grads))
        return Step(self.name, compute, needs_grad, self.elementwise)

    def run(self, *tensors: Tensor) -> Tensors:
        with _torch.without_function_rules():
            return Unwrapped.apply(self, *tensors)


class Unwrapped(torch.autograd.Function):
    @staticmethod
    def forward(step: Step, *tensors: Tensor) -> Tensors:
        # Rules refuse some calls, and choose some types, by whether a gradient is needed.
        with _torch.with_function_rules(), torch.enable_grad():
            inputs = zip(tensors, step.needs_grad, strict=True)
            results = step.compute([t.detach().requires_grad_(need) for t, need in inputs], False)
            return tuple(result.detach() for result in results)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        ctx.step = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        found = iter(ctx.step.pullback(grads).run(*ctx.saved_tensors, *grads))
        return None, *(next(found) if needed else None for needed in ctx.step.needs_grad)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:  # type: ignore[override]
        raise RuntimeError(
            f"`{ctx.step.name}` has no forward-mode gradient on flex tensors. Use `grad`, `vjp` or "
            "`jacrev` in place of `jvp`, `jacfwd` and `hessian`."
        )

    @staticmethod
    def vmap(info: Any, in_dims: Any, step: Step, *tensors: Tensor) -> tuple[Tensors, int]:
        size, pairs = info.batch_size, list(zip(tensors, in_dims[1:], strict=True))
        if step.elementwise:
            batches = [t.expand(size, *t.shape) if d is None else t.movedim(d, 0) for t, d in pairs]
            return step.run(*batches), 0
        if size == 0:
            raise ValueError(f"`{step.name}` on flex tensors cannot be mapped over an empty batch.")
        columns = [[t] * size if dim is None else t.unbind(dim) for t, dim in pairs]
        results = [step.run(*sample) for sample in zip(*columns, strict=True)]
        return tuple(map(torch.stack, zip(*results, strict=True))), 0


def _needs_grad(tensor: Tensor) -> bool:
    """Whether any transform, or ordinary autograd beneath them, follows this tensor."""
    while not tensor.requires_grad and _torch.is_transform_wrapper(tensor):
        tensor = torch.func.debug_unwrap(tensor, recurse=False)
    return tensor.requires_grad and torch.is_grad_enabled()


def _put(leaves: list[Any], tensors: Sequence[Tensor]) -> list[Any]:
    """The leaves, with `tensors` where the class `Tensor` holds a place."""
    remaining = iter(tensors)
    return [next(remaining) if leaf is Tensor else leaf for leaf in leaves]


def _take(nest: Any) -> tuple[Tensors, list[Any], Any]:
    leaves, layout = _torch.tree_flatten(nest)
    tensors = tuple(leaf for leaf in leaves if isinstance(leaf, Tensor))
    return tensors, [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves], layout


def _random_state(tensors: Sequence[Tensor], leaves: list[Any]) -> list[Tensor]:
    devices = [t.device for t in tensors[:1] if t.device.type not in ("cpu", "meta")]
    return [
        torch.get_rng_state(),
        *(torch.get_device_module(device).get_rng_state(device) for device in devices),
        *(leaf.get_state() for leaf in leaves if isinstance(leaf, torch.Generator)),
    ]


def call_unwrapped(
    name: str, function: Callable[..., Any], args: Any, kwargs: Any, elementwise: bool = False
) -> Any:
    """`function(*args, **kwargs)`, which must write to no argument, as one step of a transform."""
    tensors, leaves, layout = _take((args, kwargs))
    outline: list[Any] = []

    def compute(inputs: Sequence[Tensor], differentiated: bool) -> Tensors:
        args, kwargs = _torch.tree_unflatten(_put(leaves, inputs), layout)
        state, versions = _random_state(inputs, leaves), list(map(_torch.version, inputs))
        results, *found = _take(function(*args, **kwargs))
        fault = None
        if not all(map(torch.equal, state, _random_state(inputs, leaves))):
            fault = "draws random numbers"
        elif versions != list(map(_torch.version, inputs)):
            fault = "writes to an argument"
        elif outline and outline != found:
            fault = "gives each sample another Python value"
        if fault:
            raise RuntimeError(
                f"`{name}` {fault} here, which it cannot do with flex tensors under `torch.func`. "
                "Do that outside the transform, or use a loop and `backward()`."
            )
        outline[:] = found
        return results

    with _torch.without_function_rules():
        needs_grad = tuple(map(_needs_grad, tensors))
    results = Step(name, compute, needs_grad, elementwise and len(tensors) == 1).run(*tensors)
    return _torch.tree_unflatten(_put(outline[0], results), outline[1])
