"""The tables in which a module keeps its tensors and children."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class NoticesNewTensors(torch.nn.Module):
    """A base for layers: `.to()`, its kin and `load_state_dict` end in `meet_new_tensors`."""

    def meet_new_tensors(self) -> None:
        pass

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        self.meet_new_tensors()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self.meet_new_tensors()


def copy_module(
    module: torch.nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]
) -> torch.nn.Module:
    """A shallow copy of `module` and its children, with converted parameters and buffers."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module))
    for table in ("_parameters", "_buffers"):
        vars(copy)[table] = {
            name: None if tensor is None else convert(tensor)
            for name, tensor in vars(module)[table].items()
        }
    vars(copy)["_modules"] = {
        name: None if child is None else copy_module(child, convert)
        for name, child in module._modules.items()
    }
    return copy


def buffer_table(module: torch.nn.Module) -> dict[str, Tensor | None]:
    """The module's own buffers. Writing here runs no hooks."""
    return module._buffers


def parameter_table(module: torch.nn.Module) -> dict[str, torch.nn.Parameter | None]:
    return module._parameters


# The attribute that holds a module's children, where `Module.__getattr__` looks last.
CHILD_TABLE = "_modules"


def saved_tensor(module: torch.nn.Module, name: str) -> Any:
    """The module's own parameter or buffer, several times faster than by `getattr`."""
    return (module._parameters if name in module._parameters else module._buffers)[name]


def saved_tensors(module: torch.nn.Module) -> list[tuple[str, Tensor]]:
    """The module's own parameters, and those of its buffers that its state dict holds."""
    unsaved = module._non_persistent_buffers_set
    own = (*module._parameters.items(), *module._buffers.items())
    return [(name, tensor) for name, tensor in own if tensor is not None and name not in unsaved]
