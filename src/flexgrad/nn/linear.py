"""The binary dense layer."""

import math
import operator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import kernels
from .._torch import local
from ..resize.layers import resizes_like
from ..tensor import Signs, bits
from ..tensor.shards import own_part
from ..tensor.words import word_count


def random_signs(shape: tuple[int, ...], device: torch.types.Device = None) -> Signs:
    """Fair random signs, drawn as words so that no float copy ever exists."""
    *rows, length = shape
    size = (*rows, word_count(length, torch.int32))
    words = torch.randint(-(2**31), 2**31, size, dtype=torch.int32, device=device)
    return bits(kernels.shift(words, length, 0, False), length).signs()


def checked_size(name: str, size: int) -> int:
    try:
        size = operator.index(size)
    except TypeError:
        raise TypeError(f"`{name}` must be an integer, not {size!r}.") from None
    if size < 0:
        raise ValueError(f"`{name}` must be 0 or more, not {size}.")
    return size


@resizes_like(nn.Linear)
class BinaryLinear(nn.Module):
    """`nn.Linear` with a `Signs` weight. The input may be `Signs`, `Bits` or floats.

    `dtype` is that of the bias and of the weight's gradient. Train the weight with
    `fg.optim.Bop` or `fg.optim.Latent`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = False,
        device: torch.types.Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features = checked_size("in_features", in_features)
        self.out_features = checked_size("out_features", out_features)
        words = torch.zeros(
            out_features,
            word_count(self.in_features, torch.int32),
            dtype=torch.int32,
            device=device,
        )
        shape, dtype = (self.out_features, self.in_features), dtype or torch.get_default_dtype()
        self.weight = nn.Parameter(Signs(words, shape=shape, dtype=dtype, packed_dim=1))
        self.bias: nn.Parameter | None
        self.register_parameter(
            "bias",
            nn.Parameter(torch.empty(out_features, device=device, dtype=dtype)) if bias else None,
        )
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        signs = random_signs(tuple(self.weight.shape), self.weight.device)
        local(self.weight).copy_(own_part(signs, self.weight))
        if self.bias is not None:
            bound = 1 / math.sqrt(self.in_features) if self.in_features else 0
            self.bias.uniform_(-bound, bound)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}"
        )
