"""Optimizers for parameters that hold no floats."""

from .bop import Bop
from .latent import Latent

__all__ = ["Bop", "Latent"]
