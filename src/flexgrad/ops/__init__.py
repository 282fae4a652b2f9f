"""Op rules, by family. Importing a family registers its rules."""

from . import counts, linear, logic, masks, shape, shift  # noqa: F401
from .estimators import pack, sign

__all__ = ["pack", "sign"]
