"""Custom functions that see raw storage and return gradients of any declared shape."""

from .base import Function
from .check import gradcheck

__all__ = ["Function", "gradcheck"]
