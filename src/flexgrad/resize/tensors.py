"""Edits applied to tensors: edited copies, and their adoption by the original object."""

from collections.abc import Sequence

import torch
from torch import Tensor

from flexgrad.resize.edit import AnyEdit, Edit, Fill, GroupedEdit

_CHANNELS_LAST = {4: (0, 2, 3, 1), 5: (0, 2, 3, 4, 1)}


def check_resizable(tensor: Tensor, name: str) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        raise ValueError(f"{name} belongs to a lazy layer and has no shape yet. Run it once first.")
    if not tensor.is_leaf:
        raise ValueError(
            f"{name} is not a leaf: it was computed by {type(tensor.grad_fn).__name__}. "
            "Resize the parameter that it comes from."
        )
    if tensor.layout != torch.strided:
        raise ValueError(f"{name} has layout {tensor.layout}. Only dense tensors can be resized.")


def memory_order(tensor: Tensor) -> Sequence[int] | None:
    """The dims from outermost to innermost in memory, or None for the usual order."""
    strides = tensor.stride()
    # A dim of size 1 makes a channels-last tensor contiguous as well, so ask its strides.
    spatial = tensor.ndim in _CHANNELS_LAST and any(stride != 1 for stride in strides[2:])
    if spatial and strides[1] == 1 and strides[-1] == max(tensor.shape[1], 1):
        return _CHANNELS_LAST[tensor.ndim]
    if tensor.is_contiguous() or 0 in strides:
        return None
    return sorted(range(tensor.ndim), key=lambda dim: (-strides[dim], tensor.shape[dim] == 1))


def laid_out(tensor: Tensor, like: Tensor) -> Tensor:
    """`tensor` in the memory format of `like`. Fused optimizers rely on equal strides."""
    order = memory_order(like) if tensor.ndim == like.ndim else None
    if order is None:
        return tensor.contiguous()
    if tensor.permute(*order).is_contiguous() and memory_order(tensor) == order:
        return tensor
    result = torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device)
    return result.copy_(tensor)


def converted(values: Tensor, like: Tensor) -> Tensor:
    """`values` with the dtype and device of `like`."""
    return values.detach().to(like.device, like.dtype)


def edited(tensor: Tensor, edit: AnyEdit, fill: Fill) -> Tensor:
    """An edited copy of `tensor`, whose new entries hold `fill`."""
    if isinstance(edit, GroupedEdit):
        return _edited_by_group(tensor, edit, fill)
    if tensor.layout != torch.strided:
        return _edited_sparse(tensor, edit)
    return edit.apply(tensor, converted(fill, tensor) if isinstance(fill, Tensor) else fill)


def repeated_values(tensor: Tensor, edit: AnyEdit) -> Tensor:
    """The values of the old entries that `edit` repeats."""
    if isinstance(edit, GroupedEdit):
        blocks = tensor.tensor_split(len(edit.parts))
        return torch.cat([repeated_values(*pair) for pair in zip(blocks, edit.parts, strict=True)])
    return tensor.index_select(edit.dim, edit.origins()[edit.new].to(tensor.device))


def _edited_by_group(tensor: Tensor, edit: GroupedEdit, fill: Fill) -> Tensor:
    groups = len(edit.parts)
    fills = fill.tensor_split(groups) if isinstance(fill, Tensor) else [fill] * groups
    blocks = zip(tensor.tensor_split(groups), edit.parts, fills, strict=True)
    return torch.cat([edited(*block) for block in blocks])


def _edited_sparse(gradient: Tensor, edit: Edit) -> Tensor:
    gradient = gradient.coalesce()
    indices, values = gradient.indices(), gradient.values()
    if edit.dim < gradient.sparse_dim():
        moved = edit.destinations().to(indices.device)[indices[edit.dim]]
        kept = moved >= 0
        indices, values = indices[:, kept], values[kept]
        indices[edit.dim] = moved[kept]
    else:
        values = edit.on(edit.dim - gradient.sparse_dim() + 1).apply(values, 0)
    shape = (*gradient.shape[: edit.dim], edit.length, *gradient.shape[edit.dim + 1 :])
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False)


def swap(tensor: Tensor, contents: Tensor, gradient: Tensor | None) -> None:
    """Give `tensor` other contents, unseen by autograd, so that swapping back undoes it all."""
    tensor.grad = None
    tensor.data = contents
    tensor.grad = gradient


def cut_old_graphs(tensor: Tensor) -> None:
    """Make graphs built before now raise in backward, and give later ones a new accumulator."""
    if tensor.requires_grad and not tensor.is_inference():
        torch.autograd.graph.get_gradient_edge(tensor).node.register_prehook(_refuse_old_graph)
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.set_(tensor.data)  # type: ignore[call-overload]


def _refuse_old_graph(gradients: object) -> None:
    raise RuntimeError(
        "This graph was built before one of its tensors was resized, so its gradient no longer "
        "fits. Call backward() before the edit, or run the forward pass again after it."
    )


def blank(like: Tensor, shape: Sequence[int]) -> Tensor:
    """Zeros of the type, dtype and device of `like`."""
    return torch.zeros(tuple(shape), dtype=like.dtype, device=like.device)


def stored_like(values: Tensor, like: Tensor) -> Tensor:
    """A copy of `values` with the type, dtype and device of `like`."""
    return values.detach().to(like.device, like.dtype, copy=True)


def plain_zeros(like: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.zeros(tuple(shape), dtype=like.dtype, device=like.device)


def default_fill(tensor: Tensor) -> float:
    return 0
