"""Ops on uint16, uint32 and uint64, for which torch has few kernels: they run in int64."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._torch import tree_leaves, tree_map_only
from ..tensor.ranges import BARE_DTYPES, INTEGER_DTYPES, outlier

# The ops whose result depends on whether the top bit is a sign.
_ORDERED_NAMES = """
    lt le gt ge greater greater_equal less less_equal isclose allclose signbit abs sign sgn relu
    clamp clamp_min clamp_max maximum minimum fmax fmin amax amin aminmax max min argmax argmin
    sort argsort topk kthvalue median nanmedian mode cummax cummin searchsorted bucketize unique
    floor_divide remainder trunc_divide fmod bitwise_right_shift gcd lcm
"""
_ORDERED = frozenset(_ORDERED_NAMES.split())
_SUMS = ("sum", "nansum", "cumsum", "trace", "prod", "cumprod")
_COUNTS = ("argmax", "argmin", "argsort", "argwhere", "nonzero", "count_nonzero", "searchsorted")


def call_on_integers(
    name: str, func: Callable[..., Any], args: Any, kwargs: dict[str, Any], in_place: bool = False
) -> Any:
    """Call `func` on plain tensors, as if torch had kernels for every integer dtype."""
    leaves = tree_leaves((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    bare = next((tensor.dtype for tensor in tensors if tensor.dtype in BARE_DTYPES), None)
    if bare is None or name in ("index", "result_type"):
        return func(*args, **kwargs)
    with_floats = (
        (name == "div" and kwargs.get("rounding_mode") is None)
        or any(tensor.is_floating_point() for tensor in tensors)
        or any(isinstance(leaf, float) for leaf in leaves)
    )

    def widen(tensor: Tensor) -> Tensor:
        if tensor.dtype not in BARE_DTYPES:
            return tensor
        if (name in _ORDERED or with_floats) and (big := outlier(tensor, torch.int64)) is not None:
            raise RuntimeError(
                f"`{name}` takes uint64 values below 2**63, not {big}. Use `t.double()` if a "
                "rounded result will do."
            )
        return tensor.long()

    def signed(number: int) -> int:
        return number - 2**64 if number >= 2**63 and name not in _ORDERED else number

    wide = tree_map_only(int, signed, tree_map_only(Tensor, widen, (args, kwargs)))
    result = func(*wide[0], **wide[1])
    if in_place:
        return args[0].copy_(result)
    takes_index = name.startswith(("index", "scatter", "gather", "take", "put"))
    sized = [tensor for tensor in tensors if tensor.dim()] or tensors
    dtypes = {t.dtype for t in (tensors[:1] if takes_index else sized) if t.dtype in INTEGER_DTYPES}
    if dtypes != {bare} or name in (*_SUMS, *_COUNTS, "bucketize", "nonzero_static"):
        return result
    if isinstance(result, Tensor):
        return result.to(bare) if result.dtype == torch.int64 else result
    if isinstance(result, tuple):
        rest = [second.to(bare) if name == "aminmax" else second for second in result[1:]]
        return result[0].to(bare), *rest
    return result
