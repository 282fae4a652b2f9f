"""The API for your own storage types and op rules."""

from .tensor import FlexTensor, Window, rule, straight_through

__all__ = ["FlexTensor", "Window", "rule", "straight_through"]
