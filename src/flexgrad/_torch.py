"""Every private PyTorch API that flexgrad uses, so that a new torch release breaks one file."""

import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._ops import OpOverload as OpOverload
from torch._ops import OpOverloadPacket as OpOverloadPacket
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

_T = TypeVar("_T", bound=Tensor)
_assign_data = torch._C.TensorBase.data.__set__  # type: ignore[attr-defined]
_VIEW_KEY = torch._C.DispatchKey.ADInplaceOrView
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)

can_assign_data = torch._has_compatible_shallow_copy_type
format_values = torch._tensor_str._tensor_str
function_mode_is_active = torch._C._is_torch_function_mode_enabled
pad_sequence = torch._C._nn.pad_sequence
without_function_rules = torch._C.DisableTorchFunctionSubclass


def called_by_tensor_split() -> bool:
    """For `__int__`: `Tensor.split` takes `int` of its size before any override sees the call."""
    return sys._getframe(2).f_code is Tensor.split.__code__


def make_wrapper(
    cls: type[_T],
    raw: Tensor,
    shape: Sequence[int],
    strides: Sequence[int] | None,
    offset: int | None,
    dtype: torch.dtype,
) -> _T:
    """Make a tensor that owns no memory and shares the version counter of `raw`.

    Autograd checks the version of the wrapper that it saved, so sharing the counter is what
    makes it notice a write to the storage.
    """
    inference = raw.is_inference()
    with torch._C._InferenceMode(inference):
        blank = Tensor._make_wrapper_subclass(
            cls, shape, strides, offset, dtype=dtype, device=raw.device
        )
        if inference or type(raw) not in _PLAIN_TYPES:
            return blank
        # Inside `__torch_dispatch__`, aliases would otherwise get counters of their own.
        with (
            torch._C._SetExcludeDispatchKeyGuard(_VIEW_KEY, False),
            torch._C.DisableTorchFunction(),
        ):
            wrapper = Tensor._make_subclass(cls, raw)
            _assign_data(wrapper, blank)
        return wrapper


def assign_wrapper(wrapper: Tensor, other: Tensor) -> None:
    """Give `wrapper` the shape, dtype and device of `other`, keeping its hooks and version."""
    with torch._C._InferenceMode(False), torch._C.DisableTorchFunction():
        if wrapper.shape != other.shape:
            # The gradient accumulator remembers the shape, and only a change of dtype resets it.
            detour = torch.float32 if other.dtype == torch.float64 else torch.float64
            _assign_data(
                wrapper,
                Tensor._make_wrapper_subclass(type(other), (), dtype=detour, device=other.device),
            )
        _assign_data(wrapper, other)


def with_version_of(owner: Tensor, data: Tensor) -> Tensor:
    """Return an alias of `data` whose writes count on the version counter of `owner`."""
    if owner.is_inference() or data.is_inference() or type(data) not in _PLAIN_TYPES:
        return data
    with torch._C._InferenceMode(False), torch._C.DisableTorchFunction():
        if not can_assign_data(owner, data):
            return data
        alias = owner.detach()
        _assign_data(alias, data)
    return alias


def version(tensor: Tensor) -> int:
    """How often the tensor has been written to; inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


@cache
def is_composite(op: OpOverload) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")


def run_composite(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def returns_view(op: OpOverload) -> bool:
    return op.is_view


def names_a_view(name: str) -> bool:
    """Whether the ATen operator of this name may return a view of its first argument."""
    aliases = (
        schema.arguments[0].alias_info
        for schema in torch._C._jit_get_schemas_for_operator(f"aten::{name}")
        if schema.arguments and isinstance(schema.arguments[0].type, torch.TensorType)
    )
    return any(alias is not None and not alias.is_write for alias in aliases)


def written_arguments(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    if not op._schema.is_mutable:
        return []
    return tree_leaves(
        [
            args[position] if position < len(args) else kwargs.get(argument.name)
            for position, argument in enumerate(op._schema.arguments)
            if argument.alias_info is not None and argument.alias_info.is_write
        ]
    )


def attention_is_asking() -> bool:
    """Whether the calling rule was reached from the check that attention modules make of masks."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_name in ("apply_rules", "_route", "__torch_function__"):
        frame = frame.f_back
    return frame.f_code in (F._canonical_mask.__code__, F._none_or_dtype.__code__)


collate_functions: dict[Any, Any] = torch.utils.data._utils.collate.default_collate_fn_map
backward_pass_id = torch._C._current_graph_task_id


def run_backward(tensor: Tensor, grad: Tensor, retain_graph: bool, create_graph: bool) -> None:
    torch.autograd.graph._engine_run_backward(
        (tensor,),
        (grad,),
        retain_graph,
        create_graph,
        (),
        allow_unreachable=True,
        accumulate_grad=True,
    )


def will_accumulate(accumulator: Any) -> bool:
    """Whether the running backward pass ends in this leaf's `.grad`."""
    try:
        return torch._C._will_engine_execute_node(accumulator)
    except RuntimeError:  # how torch says that `autograd.grad` wants the gradient itself
        return False


def post_accumulate_hooks(leaf: Tensor) -> list[Any]:
    return list((leaf._post_accumulate_grad_hooks or {}).values())


def only_gradient_hook(leaf: Tensor) -> Any:
    """The leaf's post-accumulate hook, if no other hook watches its gradient."""
    hooks = post_accumulate_hooks(leaf)
    return hooks[0] if len(hooks) == 1 and not leaf._backward_hooks else None


class NoticesGradScaler:
    """A base for optimizers: `GradScaler.step` calls `meet_grad_scaler` before anything else."""

    def meet_grad_scaler(self) -> None:
        pass

    @property
    def _step_supports_amp_scaling(self) -> bool:
        self.meet_grad_scaler()
        return False


class NoticesNewTensors(torch.nn.Module):
    """A base for layers: `.to()`, its kin and `load_state_dict` end in `meet_new_tensors`."""

    def meet_new_tensors(self) -> None:
        pass

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        self.meet_new_tensors()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self.meet_new_tensors()


def aten_op(name: str) -> OpOverload:
    """Look up an operator such as "_to_copy.default"."""
    packet, overload = name.split(".")
    return getattr(getattr(torch.ops.aten, packet), overload)


def in_backward() -> bool:
    return backward_pass_id() != -1


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like `torch.compiler.disable`, but it imports dynamo only when `function` is called."""
    return torch._disable_dynamo(function)


def copy_module(
    module: torch.nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]
) -> torch.nn.Module:
    """A shallow copy of `module` and its children, with converted parameters and buffers."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module))
    for table in ("_parameters", "_buffers"):
        vars(copy)[table] = {
            name: None if tensor is None else convert(tensor)
            for name, tensor in vars(module)[table].items()
        }
    vars(copy)["_modules"] = {
        name: None if child is None else copy_module(child, convert)
        for name, child in module._modules.items()
    }
    return copy


def restart_lbfgs(optimizer: torch.optim.LBFGS) -> None:
    optimizer.state.clear()
    optimizer._numel_cache = None


# The key of flexgrad's hooks. Those of torch's handles count up from 0.
_STEP_HOOK = -1
_STEP_WRAPPER = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__


def hook_just_before_step(optimizer: torch.optim.Optimizer, hook: Callable[..., Any]) -> None:
    """Make `hook` the last of the optimizer's pre-hooks. It replaces the one set earlier."""
    optimizer._optimizer_step_pre_hooks[_STEP_HOOK] = hook
    optimizer._optimizer_step_pre_hooks.move_to_end(_STEP_HOOK)  # type: ignore[attr-defined]
    hooks: Any = optimizer._optimizer_step_pre_hooks
    hooks[_STEP_HOOK] = hook
    hooks.move_to_end(_STEP_HOOK)


def hook_just_after_step(optimizer: torch.optim.Optimizer, hook: Callable[..., Any]) -> None:
    """Make `hook` the first of the optimizer's post-hooks. It replaces the one set earlier."""
    optimizer._optimizer_step_post_hooks[_STEP_HOOK] = hook
    optimizer._optimizer_step_post_hooks.move_to_end(_STEP_HOOK, False)  # type: ignore[attr-defined]
    hooks: Any = optimizer._optimizer_step_post_hooks
    hooks[_STEP_HOOK] = hook
    hooks.move_to_end(_STEP_HOOK, last=False)


def optimizers_amid_step() -> list[torch.optim.Optimizer]:
    """Those whose `step`, with its pre-hooks and its closure, this thread is inside."""
    found, frame = [], sys._getframe().f_back
    while frame is not None:
        if frame.f_code is _STEP_WRAPPER and "out" not in frame.f_locals:
            found.append(frame.f_locals["self"])
        frame = frame.f_back
    return found


def step_copy(optimizer: torch.optim.Optimizer, groups: list[Any], state: dict[Any, Any]) -> None:
    """Take one step with a copy of `optimizer` that has these groups and state, and no hooks."""
    copy = object.__new__(type(optimizer))
    # A scheduler sets "step" on the instance, bound to the original.
    own = {
        k: v for k, v in vars(optimizer).items() if k != "step" and not k.startswith("_optimizer_")
    }
    torch.optim.Optimizer.__setstate__(copy, own | {"param_groups": groups, "state": state})
    type(optimizer).step.__wrapped__(copy)  # type: ignore[attr-defined]


def can_skip_dispatcher(tensor: torch.Tensor) -> bool:
    """Whether this is plain CPU memory that no mode, transform, tracer or profiler is watching."""
    return tensor.is_cpu and not (
        torch._C._dispatch_isTensorSubclassLike(tensor)
        or tensor.is_neg()
        or tensor.is_quantized
        or tensor._is_zerotensor()
        or torch._C._is_tracing()
        or transforms_are_active()
        or torch.autograd.profiler._is_profiler_enabled
    )


def operator_name(func: object) -> str | None:
    """The "namespace::name" of an operator, an overload or a `custom_op`; else None."""
    func = getattr(func, "_opoverload", func)
    if isinstance(func, OpOverload):
        func = func.overloadpacket
    return func._qualified_op_name if isinstance(func, OpOverloadPacket) else None


def buffer_table(module: torch.nn.Module) -> dict[str, Tensor | None]:
    """The module's own buffers. Writing here runs no hooks."""
    return module._buffers


def saved_tensors(module: torch.nn.Module) -> list[tuple[str, Tensor]]:
    """The module's own parameters, and those of its buffers that its state dict holds."""
    unsaved = module._non_persistent_buffers_set
    own = (*module._parameters.items(), *module._buffers.items())
    return [(name, tensor) for name, tensor in own if tensor is not None and name not in unsaved]


class DispatchWatcher(torch.utils._python_dispatch.TorchDispatchMode):
    """Hands `watch(op, args, kwargs)` the ops that reach the dispatcher, without loading dynamo."""

    def __init__(self, watch: Any) -> None:
        super().__init__()
        self.watch = watch

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self.watch(func, args, kwargs or {})

    def unwatched(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Call `func` with this mode off, if it is the innermost one."""
        if torch.utils._python_dispatch._get_current_dispatch_mode() is not self:
            return func(*args, **kwargs)
        torch._C._pop_torch_dispatch_stack(None)
        try:
            return func(*args, **kwargs)
        finally:
            torch._C._push_on_torch_dispatch_stack(self)


without_autocast = torch._C._DisableAutocast


@cache
def changes_geometry(name: str) -> bool:
    """Whether this in-place method changes a tensor's shape or storage, and not its values."""
    packet = getattr(torch.ops.aten, name, None)
    return packet is not None and any(
        torch.Tag.inplace_view in getattr(packet, overload).tags for overload in packet.overloads()
    )


def is_batched(tensor: Tensor) -> bool:
    """Whether a vmap, of either generation, holds a batch dim in this tensor."""
    functorch = torch._C._functorch
    return functorch.is_batchedtensor(tensor) or functorch.is_legacy_batchedtensor(tensor)


def has_tangent(tensor: Tensor) -> bool:
    """Whether forward-mode autograd is at work on this tensor, here."""
    if torch.autograd.forward_ad._current_level < 0 or not torch._C._is_fwd_grad_enabled():
        return False
    if torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.AutogradCPU):
        return False
    with without_function_rules():
        return torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None


def view_base(tensor: Tensor) -> Tensor:
    """The tensor whose history a write to this one changes."""
    return tensor if tensor._base is None else tensor._base


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


# Whether this call runs inside `torch.func.grad`, `vmap` or one of their kin.
transforms_are_active = torch._C._are_functorch_transforms_active
is_transform_wrapper = torch._C._functorch.is_functorch_wrapped_tensor
unwrap_if_dead = torch._C._functorch.unwrap_if_dead


def bare_apply(function: Any) -> Callable[..., Any]:
    """A stock Function's `apply`, without the Python layer that serves `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def is_symbolic(tensor: Tensor) -> bool:
    """Whether this stands in for a tensor while a graph is compiled, and has no values."""
    return type(tensor) not in _PLAIN_TYPES and torch._subclasses.fake_tensor.is_fake(tensor)


def is_compiled_write_back(tensor: Tensor) -> bool:
    """Whether a write to this ends a compiled graph, where only a plain `copy_` is allowed."""
    return isinstance(tensor, torch._subclasses.FakeTensor)


def compiler_is_running() -> bool:
    return torch._guards.CompileContext.try_get() is not None


def keep_uncompiled(*functions: Any) -> None:
    """Stop dynamo from starting a graph in these functions, or below them, after a graph break.

    It costs a call nothing, and dynamo still follows a call to them from a user's code.
    """
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for function in functions:
        frames.set_code_exec_strategy(function.__code__, skip)


def graph_break(reason: str) -> None:
    torch._dynamo.graph_break(msg=reason)


def leave_compiled_graph(reason: str) -> None:
    """`graph_break`, for code that dynamo runs on fake tensors and does not follow."""
    if compiler_is_running():
        raise torch._dynamo.exc.Unsupported(reason)


def dynamo_is_running_a_node() -> bool:
    return compiler_is_running() and torch._dynamo.utils.get_current_node() is not None


def forget_compiled_code() -> None:
    if "torch._dynamo" in sys.modules and torch._dynamo.convert_frame.input_codes.seen:
        torch.compiler.reset()


native_pad = torch._C._nn.pad  # where dynamo ends up, since it looks inside `F.pad`
with_function_rules = torch._C._EnableTorchFunction
HigherOrderOperator = torch._ops.HigherOrderOperator
function_rules_are_on = torch._C._is_torch_function_enabled
tree_flatten = torch.utils._pytree.tree_flatten
tree_unflatten = torch.utils._pytree.tree_unflatten


def called_within_transform() -> bool:
    """Whether `torch.func` is among the callers. Below the dispatcher, nothing else tells."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        if frame.f_globals.get("__name__") in _TRANSFORM_MODULES:
            return True
        frame = frame.f_back
    return False


_TRANSFORM_MODULES = ("torch._functorch.vmap", "torch._functorch.eager_transforms")


def _asked_by(callers: dict[str, str]) -> Callable[[], bool]:
    """A test of whether a rule serves one of these functions, each given with its module.

    The distributed engines use ordinary ops on parameters, and have no hook to ask a subclass.
    """

    def is_asking() -> bool:
        frame: Any = sys._getframe(1)
        for _ in range(16):
            module = callers.get(frame.f_code.co_name)
            if module and frame.f_globals.get("__name__", "").startswith(module):
                return True
            if (frame := frame.f_back) is None:
                break
        return False

    return is_asking


ddp_is_broadcasting = _asked_by(
    {
        "_sync_params_and_buffers": "torch.distributed.utils",
        "_distributed_broadcast_coalesced": "torch.nn.parallel",
    }
)
fsdp_is_sharding = _asked_by(
    dict.fromkeys(
        ("_init_sharded_param", "reset_sharded_param", "init_unsharded_param"),
        "torch.distributed.fsdp",
    )
)
dtensor_is_gathering = _asked_by({"_to_replicate_tensor": "torch.distributed.tensor"})
dtensor_is_scattering = _asked_by({"distribute_tensor": "torch.distributed.tensor"})
collective_is_checking = _asked_by(
    dict.fromkeys(("scatter", "gather", "all_gather"), "torch.distributed.distributed_c10d")
)
checkpoint_is_scattering = _asked_by({"_distribute_state_dict": "torch.distributed"})
module_is_converting = _asked_by({"<lambda>": "torch.nn.modules.module"})
checkpoint_is_slicing = _asked_by({"narrow_tensor_by_index": "torch.distributed"})
checkpoint_is_staging = _asked_by({"_offload_tensor": "torch.distributed.checkpoint"})
checkpoint_is_broadcasting = _asked_by({"_broadcast_tensors": "torch.distributed"})
checkpoint_is_collecting = _asked_by({"_get_optim_state_dict": "torch.distributed.checkpoint"})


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
        _assign_data(target, other)
    target._local_tensor, target._spec = other._local_tensor, other._spec


class GatherInput:
    """Storage for FSDP to gather. It wants an uneven shard's to have the shape of the values."""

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
