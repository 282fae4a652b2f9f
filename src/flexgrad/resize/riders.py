"""Optimizer state that a distributed checkpoint loads without being asked for it.

`dcp.load` reads only the keys that its target has, and a new optimizer has none of flexgrad's. So
they are also saved inside a leaf that every optimizer has: its first group's list of parameters.
Saved files name `flexgrad.resize.riders.unload`, so that function may never move.
"""

import warnings
from typing import Any, NamedTuple

from .. import _torch

Riders = dict[str, dict[str, Any]]  # By the parameter's name, and then by the key in its state.


class Rider:
    """A base for the objects that flexgrad keeps in a parameter's state."""

    def __create_write_items__(self, key: str, _: object) -> list[Any]:
        leaves, paths = _torch.leaves_being_saved()
        match paths.get(key):
            case (*optimizer, "state", str(parameter), str(entry)):
                host = ".".join(map(str, (*optimizer, "param_groups", 0, "params")))
                if host in leaves:
                    if not isinstance(leaves[host], _Carrier):
                        leaves[host] = _Carrier(leaves[host], {})
                    leaves[host].riders.setdefault(parameter, {})[entry] = self
        return [_torch.pickled_write_item(key)]


class _Carrier(NamedTuple):
    params: list[Any]
    riders: Riders

    def __reduce__(self) -> tuple[Any, ...]:
        return unload, (self.params, self.riders)


def unload(params: list[Any], riders: Riders) -> list[Any]:
    """Put the riders into the state dict that is being loaded, and return the leaf's own value."""
    if (loading := _torch.leaf_being_loaded()) is None:
        warnings.warn(
            "This checkpoint holds the ages of young entries, which this planner loads only if "
            "the state dict has their keys. Use `DefaultLoadPlanner` or a subclass of it.",
            stacklevel=2,
        )
        return params
    state_dict, (*optimizer, _, _, _) = loading
    for name, state in (_torch.element_at(state_dict, (*optimizer, "state")) or {}).items():
        state.update(riders.get(str(name), {}))
    return params
