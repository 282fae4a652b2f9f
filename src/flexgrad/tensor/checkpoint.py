"""What pickle and `torch.save` write for a flex tensor.

Saved files name `flexgrad.tensor.checkpoint.rebuild`, so that function may never move.
"""

from multiprocessing.context import get_spawning_popen
from typing import Any

import torch

from .._torch import is_symbolic

FORMAT_VERSION = 1

_types: dict[str, Any] = {}


def type_name(cls: type) -> str:
    # Built-in types go by their bare name, which leaves them free to move between modules.
    built_in = cls.__module__.startswith("flexgrad.")
    return cls.__name__ if built_in else f"{cls.__module__}.{cls.__name__}"


def register(cls: type) -> None:
    _types[type_name(cls)] = cls


def find_type(name: str) -> Any:
    if name in _types:
        return _types[name]
    # A type saved from a script is `__main__.Name` there and `script.Name` once imported.
    suffix = "." + name.rpartition(".")[2]
    namesakes = [cls for known, cls in _types.items() if known.endswith(suffix)]
    if "." in name and len(namesakes) == 1:
        return namesakes[0]
    raise RuntimeError(
        f"The checkpoint holds a tensor of type {name}, which is not defined here. "
        "Import the module that defines it before loading."
    )


def reduce(tensor: Any) -> tuple[Any, ...]:
    whole = tensor._compact()
    if whole is not tensor and (launcher := get_spawning_popen()) is not None:
        # The child gets this copy by a file descriptor, which would close before it has started.
        vars(launcher).setdefault("flexgrad_copies", []).append(whole)
    record = {
        "type": type_name(type(whole)),
        "storage": whole._storage(),
        "shape": tuple(tensor.shape),
        "dtype": tensor.dtype,
        "settings": whole._settings(),
        "requires_grad": tensor.requires_grad,
        "attributes": tensor._user_attributes(),
    }
    if is_symbolic(record["storage"][0]):  # Torch 2.11 makes its cache key from this pickle.
        record["cache_key"] = tensor._stable_hash_for_caching()
    return rebuild, (FORMAT_VERSION, record)


def check_version(version: int) -> None:
    if version != FORMAT_VERSION:
        raise RuntimeError(
            f"The checkpoint holds a flexgrad tensor of format {version}, but this release reads "
            f"format {FORMAT_VERSION}. Upgrade flexgrad to load it."
        )


def rebuild(version: int, record: dict[str, Any]) -> Any:
    check_version(version)
    try:
        tensor = find_type(record["type"])(
            *record["storage"],
            shape=record["shape"],
            dtype=record["dtype"],
            requires_grad=record["requires_grad"],
            **record["settings"],
        )
        attributes = dict(record["attributes"])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise RuntimeError(f"The checkpoint holds a damaged flexgrad tensor: {error}") from error
    for name in attributes.keys() - {"_owner", "raw", *tensor.__dict__}:
        tensor.__dict__[name] = attributes[name]
    return tensor


torch.serialization.add_safe_globals([rebuild])
