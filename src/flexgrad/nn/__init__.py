"""Layers whose weights and activations take one bit each."""

from .linear import BinaryLinear
from .sign import Sign

__all__ = ["BinaryLinear", "Sign"]
