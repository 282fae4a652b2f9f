"""Size attributes that shapes cannot tell, and the state dict entry that carries them."""

import json
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

# The state dict key, and the module attribute that maps each recorded path to its first value.
KEY = "_flexgrad_sizes"
_VERSION = 1

Undo = Callable[[], object]


def assign(module: nn.Module, path: str, value: object, journal: list[Undo]) -> None:
    """Set an attribute such as "num_heads" or "config.n_head", and note how to undo that."""
    parent, _, name = path.rpartition(".")
    owner = attrgetter(parent)(module) if parent else module
    before = getattr(owner, name)
    setattr(owner, name, value)
    journal.append(lambda: setattr(owner, name, before))


def record(module: nn.Module, path: str, journal: list[Undo]) -> None:
    """From now on, save this attribute in the module's state dict. Call it before `assign`."""
    if KEY not in vars(module):
        vars(module)[KEY] = {}
        journal.append(lambda: vars(module).pop(KEY))
        journal.append(module.register_state_dict_post_hook(_save).remove)
        journal.append(module.register_load_state_dict_pre_hook(_load).remove)
    if path not in recorded(module):
        assign(module, KEY, {**recorded(module), path: attrgetter(path)(module)}, journal)


def recorded(module: nn.Module) -> Mapping[str, Any]:
    """Each recorded attribute, with the value that it had before it was first recorded."""
    return vars(module).get(KEY, {})


def decode(entry: Tensor, module: nn.Module, key: str) -> dict[str, Any]:
    """The attributes in a saved entry. A checkpoint can set sizes only, and none that is new."""
    try:
        saved = json.loads(bytes(entry.to(torch.uint8).tolist()))
        version, sizes = saved["version"], dict(saved["sizes"])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"The checkpoint's entry {key!r} is damaged.") from error
    if version != _VERSION:
        raise ValueError(
            f"The checkpoint's entry {key!r} has version {version}, and this flexgrad reads "
            f"version {_VERSION}. Upgrade flexgrad."
        )
    for path, value in sizes.items():
        try:
            current = attrgetter(path)(module)
        except AttributeError:
            current = ...
        if "__" in path or not (_is_size(value) and _is_size(current)):
            raise ValueError(
                f"The checkpoint's entry {key!r} sets {path!r}, which is not a size of "
                f"{type(module).__name__}. Load it into the kind of model that saved it."
            )
        if isinstance(value, list) and isinstance(current, tuple):
            sizes[path] = type(current)(value)
    return sizes


def _is_size(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_size, value))
    return value is None or isinstance(value, int | float)


def _save(module: nn.Module, state_dict: dict[str, Any], prefix: str, metadata: object) -> None:
    if sizes := {path: attrgetter(path)(module) for path in recorded(module)}:
        text = json.dumps({"version": _VERSION, "sizes": sizes}, sort_keys=True)
        state_dict[prefix + KEY] = torch.tensor(list(text.encode()), dtype=torch.uint8)


def _load(module: nn.Module, state_dict: dict[str, Any], prefix: str, *unused: object) -> None:
    if prefix + KEY in state_dict:
        for path, value in decode(state_dict.pop(prefix + KEY), module, prefix + KEY).items():
            record(module, path, [])
            assign(module, path, value, [])
