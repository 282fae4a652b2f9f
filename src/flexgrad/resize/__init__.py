"""Resizing in place: the object stays, and its shape changes with all that depends on it."""

from flexgrad.resize import steps  # noqa: F401  (It registers what runs before each step.)
from flexgrad.resize.api import grow, reindex, replace, reset_state, shrink
from flexgrad.resize.checkpoint import load_state_dict
from flexgrad.resize.layers import register_layer

__all__ = [
    "grow",
    "load_state_dict",
    "register_layer",
    "reindex",
    "replace",
    "reset_state",
    "shrink",
]
