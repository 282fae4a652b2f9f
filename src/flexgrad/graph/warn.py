"""Warnings that point at the user's call, however deep within an edit they arise."""

import sys
import warnings
from typing import Any


def warn(message: str) -> None:
    """It raises under `-W error`, so call it only while the edit can still be undone."""
    frame: Any = sys._getframe()
    level = 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("flexgrad."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
