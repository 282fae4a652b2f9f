"""A layer's own initial values, drawn by its `reset_parameters` on a stand-in."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from flexgrad import _torch
from flexgrad.resize import sizes
from flexgrad.resize.layers import rule_for, tensor_of
from flexgrad.resize.tensors import blank


def initial_values(
    layer: nn.Module, shapes: Mapping[str, Sequence[int]], **attributes: object
) -> dict[str, Tensor] | None:
    """What the named tensors would hold in a new layer where they had these shapes.

    The layer is left alone. The result is None if it has no `reset_parameters`.
    """
    if not hasattr(layer, "reset_parameters"):
        return None
    blanks = {id(tensor_of(layer, name)): shape for name, shape in shapes.items()}

    def stand_in_for(tensor: Tensor) -> Tensor:
        return blank(tensor, blanks.get(id(tensor), tensor.shape))

    with torch.no_grad():
        stand_in = _torch.copy_module(layer, stand_in_for)
        rule = rule_for(layer)
        for path, value in ((rule.sizes(stand_in) if rule else {}) | attributes).items():
            if "." not in path:  # Anything deeper may be shared with the layer itself.
                sizes.assign(stand_in, path, value, [])
        stand_in.reset_parameters()  # type: ignore[operator]
    return {name: tensor_of(stand_in, name).detach() for name in shapes}
