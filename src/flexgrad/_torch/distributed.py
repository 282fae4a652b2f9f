"""The insides of DTensor, DDP, FSDP2 and distributed checkpoints."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from .wrappers import assign_data


def collective_op(name: str) -> OpOverload:
    """Look up a functional collective, such as "all_gather_into_tensor"."""
    return getattr(torch.ops._c10d_functional, name).default


def waiting_ops() -> list[OpOverload]:
    names = "wait_tensor", "_wrap_tensor_autograd"
    return [collective_op(name) for name in names if hasattr(torch.ops._c10d_functional, name)]


def local(tensor: Any) -> Any:
    """This rank's part of a DTensor, outside autograd; anything else as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def local_box(like: Any, shape: Sequence[int]) -> tuple[Sequence[int], Sequence[int]]:
    """The size and offset of this rank's part of `shape`, if it is placed like a DTensor."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return compute_local_shape_and_global_offset(tuple(shape), like.device_mesh, like.placements)


def make_dtensor(part: Tensor, like: Any, shape: torch.Size, strides: tuple[int, ...]) -> Any:
    """A DTensor placed like `like` that holds `part` itself, where `from_local` takes a view."""
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    spec = DTensorSpec(like.device_mesh, like.placements, TensorMeta(shape, strides, part.dtype))
    return type(like)(part, spec, requires_grad=False)


def assign_shard(target: Any, other: Any) -> None:
    """Give a DTensor the shape and the contents of another, keeping its hooks."""
    with torch._C.DisableTorchFunction():
        assign_data(target, other)
    target._local_tensor, target._spec = other._local_tensor, other._spec


def gather_input(data: Tensor) -> Any:
    """Storage for FSDP to gather. Of an uneven shard, it refuses a tensor of any other shape."""
    from torch.distributed.fsdp._fully_shard import _fsdp_api

    record = getattr(_fsdp_api, "AllGatherInput", None)
    return record(data, dim=0) if record else _GatherInput(data)


class _GatherInput:
    """What passes that check in releases that have no `AllGatherInput`."""

    class _AnySize(tuple[int, ...]):
        def __ne__(self, other: object) -> bool:
            return False

    def __init__(self, data: Tensor) -> None:
        self.view, self.size = data.view, lambda: self._AnySize(data.shape)


def start_state(optimizer: torch.optim.Optimizer) -> None:
    """Create an optimizer's state, as a distributed checkpoint does to have something to fill."""
    from torch.distributed.checkpoint.state_dict import _init_optim_state

    _init_optim_state(optimizer)


def can_rebuild_reducer(ddp: Any) -> bool:
    return ddp.mixed_precision is None and not ddp._delay_all_reduce_params


def rebuild_reducer(ddp: Any) -> None:
    """Have DDP reduce its parameters as they are now, with the same options and hooks."""
    hook_name = ddp._get_ddp_logging_data().get("comm_hook", "")
    ddp._remove_autograd_hooks()
    parameters, sparse = ddp._build_params_for_reducer()
    names = ddp._build_debug_param_to_name_mapping(parameters)
    ddp._ddp_init_helper(parameters, sparse, names, ddp.static_graph)
    ddp._has_rebuilt_buckets = False
    if ddp.static_graph:
        ddp.static_graph = False
        ddp._set_static_graph()
    hooks, ddp._comm_hooks = ddp._comm_hooks, []
    for hook, state in hooks:
        if hasattr(state, "start_powerSGD_iter"):
            # Its memory is per bucket, and the new buckets settle in their second step.
            state.start_powerSGD_iter = max(state.start_powerSGD_iter, state.iter + 2)
            state.error_dict, state.p_memory_dict, state.q_memory_dict = {}, {}, {}
        ddp.register_comm_hook(state, hook)
    for kind in torch.distributed.BuiltinCommHookType.__members__.values():
        if hook_name == str(kind):
            ddp._register_builtin_comm_hook(kind)


def fsdp_state_type() -> type | None:
    """The class of what `fully_shard` keeps for each call, if that has been imported."""
    module = sys.modules.get("torch.distributed.fsdp._fully_shard._fsdp_state")
    return module.FSDPState if module else None


def fsdp_modules(state: Any) -> Sequence[torch.nn.Module]:
    return getattr(state, "_modules", ())


class FsdpSlot:
    """One parameter that `fully_shard` manages."""

    def __init__(self, group: Any, record: Any) -> None:
        self._group, self.record = group, record
        self.sharded = record.sharded_param
        self.is_tensor_parallel = record.is_dtensor

    @classmethod
    def all_of(cls, state: Any) -> list["FsdpSlot"]:
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        return [cls(group, record) for group in groups if group for record in group.fsdp_params]

    def forms(self) -> list[Tensor]:
        """The objects that stand for the parameter between steps and during one."""
        return [self.sharded, getattr(self.record, "_unsharded_param", self.sharded)]

    def is_accumulating(self) -> bool:
        """Whether a gradient is waiting to be reduced."""
        waiting = self.record.unsharded_accumulated_grad is not None
        return waiting or any(f.grad is not None for f in self.forms() if f is not self.sharded)

    def show(self, parameter: Tensor) -> None:
        """Make `parameter` what the modules hold."""
        self._group.wait_for_unshard()
        self._group._to_sharded()
        self.record._setattr_on_modules(parameter)

    def shard(self, whole: Tensor) -> None:
        """Give the sharded parameter this rank's part of `whole`, which may have any shape."""
        old = self.record
        name, placement = old._param_fqn, old.fsdp_placement
        offload = self._group.offload_policy
        old._post_load_hook_handle.remove()
        vars(old).pop("_unsharded_param", None)
        old.__init__(
            *(whole, old._module_info, old.mesh_info, old.post_forward_mesh_info, old.device),
            *(lambda _: placement, old.mp_policy, offload),
        )
        assign_shard(self.sharded, old.sharded_param)
        old.sharded_param, old._param_fqn = self.sharded, name
        old._setattr_on_modules(self.sharded)


def mute_fsdp_hooks(module: torch.nn.Module) -> Callable[[], None]:
    """Let the module run on the parameters that it holds. Returns how to undo that."""
    tables = {name: vars(module)[name] for name in ("_forward_pre_hooks", "_forward_hooks")}
    for name, table in tables.items():
        vars(module)[name] = type(table)(
            (key, hook)
            for key, hook in table.items()
            if not getattr(hook, "__module__", "").startswith("torch.distributed.fsdp")
        )
    return lambda: vars(module).update(tables)
