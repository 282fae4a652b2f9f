"""Op rules, by family. Importing a family registers its rules."""

from . import (  # noqa: F401
    arithmetic,
    categories,
    conv,
    counts,
    indexing,
    linear,
    logic,
    masks,
    pad,
    pool,
    shape,
    shift,
)
from .casts import cast
from .choices import argmax, choose
from .estimators import pack, sign

__all__ = ["argmax", "cast", "choose", "pack", "sign"]
