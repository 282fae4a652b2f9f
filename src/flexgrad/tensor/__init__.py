"""`FlexTensor`, its rule registry and the built-in storage types."""

from . import engine, functions, operators  # noqa: F401  (they register the shared rules)
from .base import FlexTensor, plain
from .fallback import fallback, unpack_for
from .floats import Floats
from .functions import lower
from .ints import Ints, ints
from .one_hot import OneHot, one_hot
from .opaque import Opaque, wrap
from .packed import Bits, Packed, Signs, bits
from .registry import rule
from .straight_through import straight_through
from .window import Window

__all__ = [
    "Bits",
    "FlexTensor",
    "Floats",
    "Ints",
    "OneHot",
    "Opaque",
    "Packed",
    "Signs",
    "Window",
    "bits",
    "fallback",
    "ints",
    "lower",
    "one_hot",
    "plain",
    "rule",
    "straight_through",
    "unpack_for",
    "wrap",
]
