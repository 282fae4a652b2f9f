"""PyTorch tensors whose storage, gradient and shape are independent."""

from . import extend, graph, nn, optim
from .graph import trace
from .kernels import kernel_path
from .ops import pack, sign
from .optim.parameters import partition
from .resize import grow, load_state_dict, register_layer, reindex, replace, reset_state, shrink
from .tensor import Bits, FlexTensor, Signs, bits, fallback, wrap

__all__ = [
    "Bits",
    "FlexTensor",
    "Signs",
    "bits",
    "extend",
    "fallback",
    "graph",
    "grow",
    "kernel_path",
    "load_state_dict",
    "nn",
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
