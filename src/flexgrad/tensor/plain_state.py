"""State dicts of plain tensors only, for formats such as safetensors.

A flex tensor under `key` becomes one entry `key:name` for each tensor that it stores, and the entry
`key:flexgrad`, whose bytes are a JSON header.
"""

import json
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch

from . import checkpoint
from .base import FlexTensor

_HEADER = ":flexgrad"


def _empty_like(name: str, state: Any) -> Any:
    if not isinstance(state, Mapping):
        raise TypeError(
            f"`{name}` must be a dict, such as `model.state_dict()`, not {type(state).__name__}."
        )
    result: Any = OrderedDict()
    vars(result).update(getattr(state, "__dict__", {}))  # the versions of a model's layers
    return result


def to_plain(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Replace each flex tensor by its storage and a small header. `from_plain` undoes it."""
    result = _empty_like("state_dict", state_dict)
    for key, value in state_dict.items():
        if not isinstance(value, FlexTensor):
            result[key] = value
            continue
        _, (version, record) = checkpoint.reduce(value)
        names = checkpoint.find_type(record["type"]).stored
        for name, stored in zip(names, record["storage"], strict=True):
            result[f"{key}:{name}"] = stored.contiguous()
        header = {
            "version": version,
            "stored": names,
            "dtype": str(record["dtype"]).removeprefix("torch."),
            **{field: record[field] for field in ("type", "shape", "settings")},
        }
        result[key + _HEADER] = torch.tensor(list(json.dumps(header).encode()), dtype=torch.uint8)
    return result


def from_plain(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Rebuild the flex tensors in what `to_plain` returned, without copying their storage."""
    result = _empty_like("tensors", tensors)
    result.update(tensors)
    for key in [key.removesuffix(_HEADER) for key in tensors if key.endswith(_HEADER)]:
        try:
            header = json.loads(bytes(result.pop(key + _HEADER).tolist()))
            checkpoint.check_version(header["version"])
            record = {
                **header,
                "storage": [result.pop(f"{key}:{name}") for name in header["stored"]],
                "dtype": getattr(torch, header["dtype"]),
                "requires_grad": False,
                "attributes": {},
            }
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise RuntimeError(
                f"The entries of `{key}` are damaged or missing: {error!r}"
            ) from error
        result[key] = checkpoint.rebuild(header["version"], record)
    return result
