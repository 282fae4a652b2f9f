"""Registers an op with `torch.library`, joining its `meta` function to each back end."""

from collections.abc import Callable
from typing import Any

import torch

from . import meta, reference

_library = torch.library.Library("flexgrad", "DEF")


def define(schema: str) -> Callable[..., Any]:
    """Define the op whose functions in `meta` and the back ends have the schema's name."""
    name = _library.define(schema)
    prepare = getattr(meta, name)
    fill = torch.no_grad()(getattr(reference, name))

    def run(*args: Any) -> Any:
        out = prepare(*args)
        if out is None:
            fill(*args)
        else:
            fill(out, *args)
        return out

    _library.impl(name, run, "CompositeExplicitAutograd")
    _library.impl(name, prepare, "Meta")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    return getattr(torch.ops.flexgrad, name).default
