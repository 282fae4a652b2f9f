"""Running a model on its example so that nothing can tell afterwards."""

from __future__ import annotations

import copy
import random
import sys
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import _torch

_CONTAINERS = (dict, OrderedDict, list, set)


def copy_example(example: Any) -> Any:
    """A copy that the model may write to, as it does to a cache."""
    memo: dict[int, Any] = {id(t): t.detach().clone() for t in tensors_in(example, caches=True)}
    memo.update({id(m): m for m in _torch.tree_leaves(example) if isinstance(m, nn.Module)})
    return copy.deepcopy(example, memo)


def tensors_in(thing: Any, caches: bool = False) -> list[Tensor]:
    """The tensors in any nest of containers and objects.

    A key-value cache that a model returns is its own scratch space rather than an output.
    """
    found, seen, waiting = [], set(), [thing]
    while waiting:
        item = waiting.pop()
        if isinstance(item, Tensor):
            found.append(item)
        elif id(item) not in seen and not isinstance(item, nn.Module | type | ModuleType):
            seen.add(id(item))
            if isinstance(item, Mapping):
                parts = list(item.values())
            elif isinstance(item, list | tuple | set):
                parts = list(item)
            elif caches or not type(item).__name__.endswith("Cache"):
                parts = list(getattr(item, "__dict__", {}).values())
                parts += [getattr(item, name, None) for name in getattr(item, "__slots__", ())]
            else:
                continue
            waiting += reversed(parts)
    return found


@contextmanager
def sandbox(model: nn.Module, training: bool = False) -> Iterator[None]:
    """Modes, buffers, attributes and random states are put back on leaving."""
    with ExitStack() as stack:
        devices = {t.device for t in model.parameters() if t.device.type not in ("cpu", "meta")}
        kind = next((device.type for device in devices), "cuda")
        stack.enter_context(torch.random.fork_rng(list(devices), device_type=kind))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for seed in (torch.default_generator.manual_seed, random.seed, np.random.seed):
            seed(0)
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.no_grad())
        clones: dict[int, Tensor] = {}
        for module in model.modules():
            buffers = dict(_torch.buffer_table(module).items())
            stack.callback(_restore, module, dict(vars(module)), buffers, module.training)
            _isolate(module, buffers, clones)
            # Batch statistics may need a larger batch than the example. `train()` is not called,
            # since some layers merge weights there.
            if module.training != (mode := training and "running_mean" not in buffers):
                module.training = mode
        yield


def _isolate(module: nn.Module, buffers: dict[str, Any], clones: dict[int, Tensor]) -> None:
    state = vars(module)
    # Among these are its tables of hooks, which some models add to when they first run.
    state.update({name: held.copy() for name, held in state.items() if type(held) in _CONTAINERS})
    for name, buffer in buffers.items():
        if buffer is not None:
            clone = clones.setdefault(id(buffer), buffer.clone())
            _torch.buffer_table(module)[name] = clone
    if state.get("max_norm") and isinstance(module, nn.Embedding | nn.EmbeddingBag):
        state["max_norm"] = float("inf")  # A look-up would rescale the weight's rows.


def _restore(module: nn.Module, state: dict[str, Any], buffers: dict[str, Any], mode: bool) -> None:
    vars(module).clear()
    vars(module).update(state)
    if isinstance(module, torch.jit.ScriptModule):  # It keeps these outside its dict.
        module.training = mode
        for name, buffer in buffers.items():
            _torch.buffer_table(module)[name] = buffer
