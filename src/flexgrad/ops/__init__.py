"""Op rules, by family. Importing a family registers its rules."""

import torch

from .._torch import keep_uncompiled
from . import (  # noqa: F401
    arithmetic,
    categories,
    conv,
    counts,
    hidden,
    indexing,
    linear,
    logic,
    masks,
    pad,
    pool,
    shape,
    shift,
)
from .casts import cast
from .choices import argmax, choose
from .estimators import pack, sign

__all__ = ["argmax", "cast", "choose", "pack", "sign"]

# A backward pass that starts inside a compiled function would be compiled frame by frame.
keep_uncompiled(
    *(
        node.backward
        for node in torch.autograd.Function.__subclasses__()
        if node.__module__.startswith("flexgrad.")
    )
)
