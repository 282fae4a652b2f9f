"""A layer's own initial values, drawn by its `reset_parameters` on a stand-in."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from .. import _torch
from . import sizes
from .layers import rule_for, tensor_of
from .tensors import stored_like, zeros


def initial_values(
    layer: nn.Module, shapes: Mapping[str, Sequence[int]], **attributes: object
) -> dict[str, Tensor] | None:
    """What the named tensors would hold in a new layer where they had these shapes.

    The layer is left alone. The result is None if it has no `reset_parameters`.
    """
    if not hasattr(layer, "reset_parameters"):
        return None
    blanks = {id(tensor_of(layer, name)): shape for name, shape in shapes.items()}
    # A stock layer draws floats whatever its weight stores; they are rounded when they are added.
    draws_floats = layer.reset_parameters.__module__.startswith("torch.")

    def stand_in_for(tensor: Tensor) -> Tensor:
        blank = zeros(tensor, blanks.get(id(tensor), tensor.shape))
        return blank if draws_floats else stored_like(blank, tensor)

    with torch.no_grad():
        stand_in = _torch.copy_module(layer, stand_in_for)
        rule = rule_for(layer)
        for path, value in ((rule.sizes(stand_in) if rule else {}) | attributes).items():
            if "." not in path:  # Anything deeper may be shared with the layer itself.
                sizes.assign(stand_in, path, value, [])
        stand_in.reset_parameters()  # type: ignore[operator]
    return {name: tensor_of(stand_in, name).detach() for name in shapes}
