"""timm's real models, without torchvision.

timm imports torchvision for its data loaders, and its models use none of it. Every build of
torchvision is tied to one build of torch, so `make test` installs timm alone.
"""

import importlib.util
import sys
from unittest.mock import MagicMock

_PARTS = "datasets transforms transforms.functional ops ops.misc models models.feature_extraction"


def import_timm():
    if "timm" in sys.modules or importlib.util.find_spec("torchvision"):
        return importlib.import_module("timm")
    names = ["torchvision", *(f"torchvision.{part}" for part in _PARTS.split())]
    sys.modules.update(dict.fromkeys(names, stand_in := MagicMock()))
    stand_in.FrozenBatchNorm2d = type("FrozenBatchNorm2d", (), {})
    try:
        return importlib.import_module("timm")
    finally:
        for name in names:
            del sys.modules[name]
