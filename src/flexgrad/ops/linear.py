"""Matrix products with a packed operand."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import kernels
from .._torch import OpOverload, without_function_rules
from ..tensor import FlexTensor, Packed, plain, rule, unpack_for
from .factored import times_rows, weight_gradient

aten = torch.ops.aten


def has_kernel(*operands: Any) -> bool:
    """Whether each operand is packed or a plain dense float tensor, and one is packed."""
    return any(isinstance(t, Packed) for t in operands) and all(
        isinstance(t, Packed)
        or (
            isinstance(t, Tensor)
            and not isinstance(t, FlexTensor)
            and t.is_floating_point()
            and t.layout == torch.strided
            and not t.is_nested
        )
        for t in operands
    )


def check_devices(name: str, *operands: Tensor | None) -> None:
    devices = dict.fromkeys(str(tensor.device) for tensor in operands if tensor is not None)
    if len(devices) > 1:
        raise RuntimeError(
            f"The operands of `{name}` are on the devices {' and '.join(devices)}. "
            "Move them to one with `.to(device)`."
        )


def product_dtype(a: Tensor, b: Tensor) -> torch.dtype:
    """A packed operand is exact in every dtype, so it follows autocast or the float operand."""
    if isinstance(a, Packed) and isinstance(b, Packed):
        dtype = torch.promote_types(a.dtype, b.dtype)
    else:
        dtype = b.dtype if isinstance(a, Packed) else a.dtype
    device = a.device.type
    if dtype != torch.float64 and device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return dtype


def _product(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """`a @ b` for matrices, or equal batches of them, of which at least one is packed."""
    if a.dim() != b.dim() or a.shape[-1] != b.shape[-2] or a.shape[:-2] != b.shape[:-2]:
        raise RuntimeError(
            f"The shapes {tuple(a.shape)} and {tuple(b.shape)} cannot be multiplied. "
            "Shapes count bits, not words."
        )
    if not isinstance(b, Packed):
        return _product(b.mT, a.mT, dtype).mT.contiguous()
    depth, width = b.shape[-2:]
    if isinstance(a, Packed):
        return kernels.packed_matmul(a._rows(-1), b._rows(-2), depth, a.off, b.off, dtype)
    if b.packed_dim == b.dim() - 2:
        return kernels.float_matmul(a.to(dtype), b._rows(-2), depth, b.off, True)
    return kernels.float_matmul(a.to(dtype), b._rows(-1), width, b.off, False)


@rule(aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default, on=Packed, pass_op=True)
def _multiply(op: OpOverload, a: Tensor, b: Tensor) -> Any:
    ranks = {"mm": (2, 2), "bmm": (3, 3), "mv": (2, 1), "dot": (1, 1)}[op.overloadpacket.__name__]
    if not has_kernel(a, b) or (a.dim(), b.dim()) != ranks:
        return NotImplemented
    check_devices("matmul", a, b)
    dtype = torch.promote_types(a.dtype, b.dtype)
    if b.dim() > 1:
        return _product(a, b, dtype)
    return _product(torch.atleast_2d(a), b[:, None], dtype).view(a.shape[:-1])


@rule(aten.addmm.default, on=Packed)
def _addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    if not has_kernel(a, b) or a.dim() != 2 or isinstance(bias, FlexTensor):
        return NotImplemented
    check_devices("addmm", bias, a, b)
    dtype = torch.promote_types(a.dtype, b.dtype)
    result = _product(a, b, torch.promote_types(dtype, torch.float32)).mul_(alpha)
    return (result.add_(bias, alpha=beta) if beta else result).to(dtype)


@rule(torch.matmul, torch.linalg.matmul, Tensor.matmul, Tensor.__matmul__, on=Packed)
def _matmul(input: Any, other: Any, **kwargs: Any) -> Any:
    if not has_kernel(input, other):
        return NotImplemented
    with without_function_rules():
        dtype = product_dtype(input, other)
        a, b = input.to(dtype), other.to(dtype)
        if b.dim() == 1 and a.dim() > 0 and not kwargs:
            # The gradients of `mv` and `dot` are elementwise products, which would unpack.
            return torch.matmul(a, b[:, None]).squeeze(-1)
        return torch.matmul(a, b, **kwargs)


def _flat_rows(tensor: Tensor) -> Tensor:
    """Merge the leading dims of a plain tensor."""
    return (
        tensor
        if tensor.dim() == 2
        else tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])
    )


class Linear(torch.autograd.Function):
    """`F.linear` as one graph node: the same kernels as `@`, with less Python around them."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        ctx.input_shape = x.shape
        ctx.save_for_backward(
            x if ctx.needs_input_grad[1] else None, weight if ctx.needs_input_grad[0] else None
        )
        # The bias is added before the one rounding to a narrow dtype.
        wide = dtype if bias is None else torch.promote_types(dtype, torch.float32)
        depth = x.shape[-1]
        if not isinstance(weight, Packed):
            assert isinstance(x, Packed)
            rows = _flat_rows(x._rows())
            out = kernels.float_matmul(weight.to(wide), rows, depth, x.off, True).T.contiguous()
        elif isinstance(x, Packed):
            rows = _flat_rows(x._rows())
            out = kernels.packed_matmul(rows, weight._rows(), depth, x.off, weight.off, wide)
        else:
            out = kernels.float_matmul(
                _flat_rows(x).to(wide), weight._rows(), depth, weight.off, True
            )
        if bias is not None:
            out = out.add_(bias).to(dtype)
        # Detached, so that autograd takes the result for a fresh tensor and not for a view.
        return (out if x.dim() == 2 else out.view(*x.shape[:-1], weight.shape[0])).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight = ctx.saved_tensors
        with without_function_rules():
            grad = _flat_rows(plain(grad))
            return (
                None if weight is None else times_rows(grad, weight).view(ctx.input_shape),
                None if x is None else weight_gradient(ctx.next_functions[1][0], grad.T, x),
                grad.sum(0) if ctx.needs_input_grad[2] else None,
                None,
            )


@rule(F.linear, on=Packed)
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    with without_function_rules():
        if not has_kernel(input, weight):
            return NotImplemented
        check_devices("linear", input, weight, bias)
        if input.dim() == 0 or weight.dim() == 0 or input.shape[-1] != weight.shape[-1]:
            raise RuntimeError(
                f"`input` of shape {tuple(input.shape)} does not fit `weight` of shape "
                f"{tuple(weight.shape)}: their last dims, counted in bits, must be equal."
            )
        dtype = product_dtype(input, weight)
        if weight.dim() == 2 and (
            bias is None or (not isinstance(bias, FlexTensor) and bias.shape == weight.shape[:1])
        ):
            return Linear.apply(input, weight, bias, dtype)
    if weight.dim() > 2:
        raise RuntimeError(
            f"`weight` must have one or two dims, not the shape {tuple(weight.shape)}."
        )
    product = _matmul(input, weight.t())
    if bias is None:
        return product
    return product + unpack_for("linear", bias).expand(product.shape).to(dtype)
