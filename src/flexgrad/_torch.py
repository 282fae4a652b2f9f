"""Every private PyTorch API that flexgrad uses, so that a new torch release breaks one file."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._ops import OpOverload as OpOverload
from torch._ops import OpOverloadPacket as OpOverloadPacket
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

_T = TypeVar("_T", bound=Tensor)
_assign_data = torch._C.TensorBase.data.__set__  # type: ignore[attr-defined]
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)

can_assign_data = torch._has_compatible_shallow_copy_type
format_values = torch._tensor_str._tensor_str
function_mode_is_active = torch._C._is_torch_function_mode_enabled
without_function_rules = torch._C.DisableTorchFunctionSubclass


def make_wrapper(
    cls: type[_T],
    raw: Tensor,
    shape: Sequence[int],
    strides: Sequence[int] | None,
    offset: int | None,
    dtype: torch.dtype,
) -> _T:
    """Make a tensor that owns no memory and shares the version counter of `raw`.

    Autograd checks the version of the wrapper that it saved, so sharing the counter is what
    makes it notice a write to the storage.
    """
    inference = raw.is_inference()
    with torch._C._InferenceMode(inference):
        blank = Tensor._make_wrapper_subclass(
            cls, shape, strides, offset, dtype=dtype, device=raw.device
        )
        if inference or type(raw) not in _PLAIN_TYPES:
            return blank
        with torch._C.DisableTorchFunction():
            wrapper = Tensor._make_subclass(cls, raw)
            _assign_data(wrapper, blank)
        return wrapper


def assign_wrapper(wrapper: Tensor, other: Tensor) -> None:
    """Give `wrapper` the shape, dtype and device of `other`, keeping its hooks and version."""
    with torch._C._InferenceMode(False), torch._C.DisableTorchFunction():
        if wrapper.shape != other.shape:
            # The gradient accumulator remembers the shape, and only a change of dtype resets it.
            detour = torch.float32 if other.dtype == torch.float64 else torch.float64
            _assign_data(
                wrapper,
                Tensor._make_wrapper_subclass(type(other), (), dtype=detour, device=other.device),
            )
        _assign_data(wrapper, other)


def with_version_of(owner: Tensor, data: Tensor) -> Tensor:
    """Return an alias of `data` whose writes count on the version counter of `owner`."""
    if owner.is_inference() or data.is_inference() or type(data) not in _PLAIN_TYPES:
        return data
    with torch._C._InferenceMode(False), torch._C.DisableTorchFunction():
        if not can_assign_data(owner, data):
            return data
        alias = owner.detach()
        _assign_data(alias, data)
    return alias


def version(tensor: Tensor) -> int:
    """How often the tensor has been written to; inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


@contextmanager
def inside_dispatch() -> Iterator[None]:
    """Let views of storage share its version counter, which `__torch_dispatch__` turns off."""
    with (
        torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False),
        without_function_rules(),
        torch.no_grad(),
    ):
        yield


@cache
def is_composite(op: OpOverload) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")


def run_composite(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def returns_view(op: OpOverload) -> bool:
    return op.is_view


def names_a_view(name: str) -> bool:
    """Whether the ATen operator of this name may return a view of its first argument."""
    aliases = (
        schema.arguments[0].alias_info
        for schema in torch._C._jit_get_schemas_for_operator(f"aten::{name}")
        if schema.arguments and isinstance(schema.arguments[0].type, torch.TensorType)
    )
    return any(alias is not None and not alias.is_write for alias in aliases)


def written_arguments(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    if not op._schema.is_mutable:
        return []
    return tree_leaves(
        [
            args[position] if position < len(args) else kwargs.get(argument.name)
            for position, argument in enumerate(op._schema.arguments)
            if argument.alias_info is not None and argument.alias_info.is_write
        ]
    )


def aten_op(name: str) -> OpOverload:
    """Look up an operator such as "_to_copy.default"."""
    packet, overload = name.split(".")
    return getattr(getattr(torch.ops.aten, packet), overload)
