"""PyTorch tensors whose storage, gradient and shape are independent."""

from . import extend, graph, nn, optim
from .graph import trace
from .kernels import kernel_path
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

__all__ = [
    "Bits",
    "FlexTensor",
    "Floats",
    "Ints",
    "OneHot",
    "Signs",
    "argmax",
    "bits",
    "cast",
    "choose",
    "extend",
    "fallback",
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
    "trace",
    "wrap",
]
