"""PyTorch tensors whose storage, gradient and shape are independent."""

from . import extend, nn, optim
from .kernels import kernel_path
from .ops import pack, sign
from .optim.parameters import partition
from .tensor import Bits, FlexTensor, Signs, bits, fallback, wrap

__all__ = [
    "Bits",
    "FlexTensor",
    "Signs",
    "bits",
    "extend",
    "fallback",
    "kernel_path",
    "nn",
    "optim",
    "pack",
    "partition",
    "sign",
    "wrap",
]
