"""PyTorch tensors whose storage, gradient and shape are independent."""

from . import distributed as _distributed  # noqa: F401  (it registers rules)
from . import extend, graph, nn, optim
from .function import Function, gradcheck
from .graph import trace
from .kernels import kernel_path
from .memory import summary
from .ops import argmax, cast, choose, pack, sign
from .optim.parameters import partition
from .resize import grow, load_state_dict, register_layer, reindex, replace, reset_state, shrink
from .tensor import (
    Bits,
    FlexTensor,
    Floats,
    Ints,
    OneHot,
    Signs,
    bits,
    fallback,
    ints,
    one_hot,
    wrap,
)
from .tensor.plain_state import from_plain, to_plain

__all__ = [
    "Bits",
    "FlexTensor",
    "Floats",
    "Function",
    "Ints",
    "OneHot",
    "Signs",
    "argmax",
    "bits",
    "cast",
    "choose",
    "extend",
    "fallback",
    "from_plain",
    "gradcheck",
    "graph",
    "grow",
    "ints",
    "kernel_path",
    "load_state_dict",
    "nn",
    "one_hot",
    "optim",
    "pack",
    "partition",
    "register_layer",
    "reindex",
    "replace",
    "reset_state",
    "shrink",
    "sign",
    "summary",
    "to_plain",
    "trace",
    "wrap",
]
