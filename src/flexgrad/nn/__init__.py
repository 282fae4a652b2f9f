"""Layers whose weights and activations take one bit each."""

from .conv import BinaryConv2d
from .convert import binarize
from .linear import BinaryLinear
from .sign import Sign

__all__ = ["BinaryConv2d", "BinaryLinear", "Sign", "binarize"]
