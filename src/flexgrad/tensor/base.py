"""The tensor subclass whose shape and dtype are those of its gradient."""

from __future__ import annotations

import copy
import inspect
import uuid
from collections.abc import Callable, Sequence
from functools import wraps
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function

from .. import _torch
from .._torch import function_rules_are_on, transforms_are_active, without_function_rules
from . import checkpoint, shards
from .attributes import FlattenUnlessConverting, StoredField
from .display import show
from .readings import READING, shares_storage
from .registry import EVERY_FUNCTION, EVERY_OPERATOR, PAST_THE_RULES, UNDER_TRANSFORMS, apply_rules
from .straight_through import straight_through
from .window import Window

if TYPE_CHECKING:
    from typing_extensions import Self

_TO_COPY = _torch.aten_op("_to_copy.default")


class FlexTensor(Tensor):
    """A tensor whose `shape` and `dtype` are its gradient's, while `raw` is what it stores.

    A storage type names its tensors in `stored` and any constants in `settings`, and defines
    `unpack` and optionally `pack`. It is built as `Type(*stored, shape=..., **settings)`.
    """

    stored: ClassVar[tuple[str, ...]] = ("raw",)
    settings: ClassVar[tuple[str, ...]] = ()

    raw: Tensor
    # A view stores nothing itself: it reads and writes its window of this tensor on demand.
    _owner: Any = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name in {"raw", *cls.stored}:
            setattr(cls, name, StoredField(name))
        if "unpack" in cls.__dict__:
            cls.unpack = _differentiable(cls.__dict__["unpack"])  # type: ignore[method-assign, assignment]
        checkpoint.register(cls)
        # A DataLoader's worker would otherwise stack a batch into shared float memory.
        _torch.collate_functions[cls] = lambda batch, **_: torch.stack(batch)
        _keep_uncompiled(cls)

    def __new__(
        cls,
        *storage: Tensor,
        shape: Sequence[int],
        dtype: torch.dtype = torch.float32,
        requires_grad: bool = False,
        **settings: Any,
    ) -> Self:
        if len(storage) != len(cls.stored) or set(settings) != set(cls.settings):
            raise TypeError(
                f"{cls.__name__} takes the tensors {cls.stored} and the settings {cls.settings}, "
                f"but got {len(storage)} tensors and the settings {tuple(settings)}."
            )
        shape = torch.Size(shape)
        check_gradient(shape, dtype)
        storage = tuple(map(as_storage, cls.stored, storage))
        if any(tensor.device != storage[0].device for tensor in storage):
            raise ValueError(f"The tensors {cls.stored} must be on one device. Move them first.")
        cls.check(*storage, shape=shape, **settings)
        tensor = cls._over(storage, shape, dtype, settings)
        return tensor.requires_grad_() if requires_grad else tensor  # type: ignore[return-value]

    # What a storage type defines.

    def unpack(self) -> Tensor:
        """The values as a plain float tensor. The gradient passes back unchanged."""
        raise NotImplementedError(f"{type(self).__name__} must define `unpack()`.")

    @classmethod
    def pack(cls, values: Tensor, *args: Any, **settings: Any) -> Self:
        """Round plain values to the nearest tensor that this type can hold."""
        raise RuntimeError(
            f"{cls.__name__} defines no `pack(values)`, so values cannot be stored in it. "
            "Define that classmethod, or write to `.raw`."
        )

    @classmethod
    def check(cls, *storage: Any, shape: torch.Size, **settings: Any) -> None:
        """Raise if the storage does not fit the shape. Runs on construction and on loading."""

    # What a type may override to serve views and writes without unpacking.

    @classmethod
    def owner_strides(
        cls, *storage: Any, shape: Sequence[int], **settings: Any
    ) -> tuple[int, ...] | None:
        """The strides that windows are counted in; `None` is contiguous."""
        return None

    def view_settings(self, window: Window) -> dict[str, Any] | None:
        """The settings of a view of this type, or `None` if the type cannot hold that window."""
        return None

    def read(self, window: Window) -> Self:
        """The entries in a window that `view_settings` accepted, as an alias or as a copy."""
        raise NotImplementedError(f"{type(self).__name__} defines `view_settings` but not `read`.")

    def write(self, window: Window, values: Tensor) -> None:
        """Store values of the window's shape there, or raise and change nothing."""
        whole = torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device=self.device)
        whole.copy_(self.unpack()).as_strided(*window).copy_(plain(values))
        packed = self.like(whole)
        # Packing recomputes scales, which may move a value by a rounding error.
        tolerance = 4 * torch.finfo(self.dtype).eps
        fits = torch.isclose(packed.unpack(), whole, rtol=tolerance, atol=0, equal_nan=True)
        if not fits.all():
            raise self._cannot_hold(whole[~fits][0].item())
        self._overwrite(packed)

    # What every type gets.

    def like(self, values: Tensor) -> Self:
        """Round plain values, of any shape, to a new tensor of this type, settings and dtype."""
        with torch.no_grad():
            return self.pack(plain(values).detach(), **self._settings())._alias(self.dtype)

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The bytes that are really stored."""
        return sum(tensor.nbytes for tensor in self._resolved()._storage())

    @property  # type: ignore[override]
    def data(self) -> Self:
        return self.detach()  # type: ignore[return-value]

    @data.setter
    def data(self, other: Tensor) -> None:
        if type(other) is not type(self):
            if not isinstance(other, Tensor):
                raise TypeError(f"`data` must be a tensor, not {type(other).__name__}.")
            values, other = other, self.like(other)
            with torch.no_grad():
                other.copy_(values)  # refuses values that `like` had to round
        assert isinstance(other, FlexTensor)
        if other._owner is not None:
            other = other.detach().clone()  # type: ignore[assignment]
            assert isinstance(other, FlexTensor)
        first, *rest = other._storage()
        first = _torch.with_version_of(self._root()._storage()[0], first)
        _torch.assign_wrapper(self, other)
        self.__dict__.pop("_owner", None)
        self.__dict__.update(zip(self.stored, (first, *rest), strict=True), **other._settings())

    def backward(self, *args: Any, **kwargs: Any) -> None:
        if is_dynamo_compiling() or not _torch.rules_come_first():
            return super().backward(*args, **kwargs)
        # Torch's own way to the rules costs more than a small backward pass.
        return self.__torch_function__(Tensor.backward, (type(self),), (self, *args), kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "raw" or name in self.stored:
            # `t.raw ^= mask` ends in an assignment, and aliases of `t` must see any new content.
            StoredField.assign(self, name, value)
        else:
            super().__setattr__(name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:  # type: ignore[override]
        if not self.is_leaf:
            raise RuntimeError(
                f"Only leaf tensors can be deep-copied, and this {self._describe()} is a result. "
                "Copy `t.detach()` instead."
            )
        whole = self._compact()
        storage = tuple(copy.deepcopy(tensor, memo) for tensor in whole._storage())
        twin = memo[id(self)] = whole._over(storage, self.shape, self.dtype, whole._settings())
        twin.requires_grad_(self.requires_grad)
        twin.grad = copy.deepcopy(self.grad, memo)
        twin.__dict__.update(copy.deepcopy(self._user_attributes(), memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        return checkpoint.reduce(self)

    def __repr__(self) -> str:  # type: ignore[override]
        return show(self)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if transforms_are_active():
            return apply_rules(UNDER_TRANSFORMS, None, (cls,), (func, args, kwargs or {}), {})
        return apply_rules(func, EVERY_FUNCTION, types, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function_rules_are_on() and not _torch.in_backward():
            with without_function_rules():
                apply_rules(PAST_THE_RULES, None, (cls,), (func, args, kwargs or {}), {})
        # `torch.tensor` and its kin pass no rule for functions, and must not share the storage.
        wants_copy = func is _TO_COPY and function_rules_are_on()
        with without_function_rules(), torch.no_grad():
            result = apply_rules(func, EVERY_OPERATOR, types, args, kwargs or {})
            if wants_copy and isinstance(result, FlexTensor) and shares_storage(result, args[0]):
                return result.clone()
            return result

    def _flatten(self) -> tuple[list[str], Any]:
        names = list(self.stored) if self._owner is None else ["_owner"]
        return names, (type(self), self.dtype, self._settings(), self.storage_offset())

    __tensor_flatten__ = FlattenUnlessConverting(_flatten)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Any], context: Any, shape: Sequence[int], strides: Sequence[int]
    ) -> FlexTensor:
        cls, dtype, settings, offset = context
        if "_owner" in inner:
            return inner["_owner"]._view(Window(tuple(shape), tuple(strides), offset))
        storage = tuple(inner[name] for name in cls.stored)
        if _torch.is_symbolic(storage[0]):
            storage[0].is_graph_input = True
        return cls._over(storage, shape, dtype, settings)

    def __coerce_tangent_metadata__(self) -> Tensor:
        """Tell `torch.compile` that this output's gradient will be a plain tensor."""
        with without_function_rules():
            tangent = self._root()._storage()[0].new_empty(self.shape, dtype=self.dtype)
        # The caller goes on to ask for the inner tensors, as if it were still a wrapper.
        tangent.__tensor_flatten__ = lambda: ([], None)  # type: ignore[attr-defined]
        return tangent

    def _stable_hash_for_caching(self) -> str:
        """Never equal: torch's cache of traced graphs would not notice that a rule has changed."""
        return uuid.uuid4().hex

    def fsdp_pre_all_gather(
        self, mesh: Any, shape: torch.Size, strides: Any, module: Any, policy: Any
    ) -> tuple[Any, Any]:
        return shards.before_gather(self, mesh.size(), shape)

    def fsdp_post_all_gather(
        self, gathered: Sequence[Tensor], length: int, dtype: torch.dtype, *, out: Any = None
    ) -> tuple[Self, tuple[()]] | None:
        return (shards.after_gather(self, gathered, length, dtype), ()) if out is None else None

    # Plumbing for rules.

    @classmethod
    def _over(
        cls,
        storage: tuple[Tensor, ...],
        shape: Sequence[int],
        dtype: torch.dtype,
        settings: dict[str, Any],
    ) -> Self:
        """Construct from storage that is known to be valid."""
        strides = cls.owner_strides(*storage, shape=shape, **settings)
        tensor = _torch.make_wrapper(cls, storage[0], shape, strides, None, dtype)
        tensor.__dict__.update(zip(cls.stored, storage, strict=True), **settings)
        return tensor

    def _storage(self) -> tuple[Tensor, ...]:
        return tuple(self.__dict__[name] for name in self.stored)

    def _settings(self) -> dict[str, Any]:
        return {name: self.__dict__[name] for name in self.settings}

    def _user_attributes(self) -> dict[str, Any]:
        own = {"_owner", READING, *self.stored, *self.settings}
        return {name: value for name, value in self.__dict__.items() if name not in own}

    def _root(self) -> FlexTensor:
        return self if self._owner is None else self._owner

    def _alias(self, dtype: torch.dtype | None = None) -> Self:
        """A new object over the same storage, outside any graph."""
        with without_function_rules():
            if self._owner is None:
                return self._over(
                    self._storage(), self.shape, dtype or self.dtype, self._settings()
                )
            owner = self._owner if dtype in (None, self.dtype) else self._owner._alias(dtype)
            return owner._view(Window.of(self))

    def _view(self, window: Window) -> Any:
        """A view of this owner, which must be private: a resize gives an object other storage."""
        settings = self.view_settings(window)
        cls = View if settings is None else type(self)
        with without_function_rules():
            view = _torch.make_wrapper(cls, self.__dict__[self.stored[0]], *window, self.dtype)
        view.__dict__.update(settings or {}, _owner=self)
        return view

    def _resolved(self) -> Self:
        """A tensor with these values that has storage of its own, for reading only."""
        if self._owner is None:
            return self
        with without_function_rules():
            return self._owner.read(Window.of(self))

    def _compact(self) -> Self:
        """Like `_resolved`, but holding nothing beyond this tensor's own entries."""
        if self._owner is None:
            return self
        return self.detach().clone()  # type: ignore[return-value]

    def _exposed(self, name: str) -> Tensor:
        """A view's storage, as users get it."""
        tensor = getattr(self._resolved(), name)
        return StoredField.read_only_unless_alias(tensor, getattr(self._owner, name))

    def _overwrite(self, other: FlexTensor) -> None:
        for target, source in zip(self._storage(), other._storage(), strict=True):
            if target.shape == source.shape:
                target.copy_(source)
            else:
                target.set_(source.to(target, copy=True))  # type: ignore[call-overload]

    def _before_write(self) -> None:
        """The compiler cannot tell which other inputs of a graph share this one's storage."""
        raw = self._root()._storage()[0]
        if hasattr(raw, "is_graph_input") and _torch.dynamo_is_running_a_node():
            _torch.leave_compiled_graph(f"A write to a {self._describe()} that is a graph input.")

    def _check_exact(self, op_name: str) -> None:
        """Raise if an op with no rule would compute on other values than the stored ones."""

    def _shown_values(self) -> Tensor | None:
        return self.detach().unpack()  # type: ignore[attr-defined]

    def _describe(self) -> str:
        return f"{type(self).__name__} tensor of shape {tuple(self.shape)}"

    def _cannot_hold(self, value: object) -> RuntimeError:
        return RuntimeError(
            f"A {self._describe()} cannot hold the value {value}. To compute with other values, "
            "use `t.unpack()`; to train it, use `fg.optim.Bop` or `fg.optim.Latent`."
        )


def _keep_uncompiled(cls: type) -> None:
    for member in vars(cls).values():
        parts = (member, *(getattr(member, name, None) for name in ("__func__", "fget", "fset")))
        _torch.keep_uncompiled(*filter(inspect.isfunction, parts))


_keep_uncompiled(FlexTensor)


def plain(value: Any) -> Any:
    """Unpack a flex tensor, without reporting it; return anything else as it is."""
    return value.unpack() if isinstance(value, FlexTensor) else value


def check_gradient(shape: Sequence[int], dtype: torch.dtype) -> None:
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"`dtype` is the gradient's and must be a float dtype, not {dtype}.")
    for size in shape:
        if size < 0:
            raise ValueError(f"The gradient's shape must not be negative, but is {tuple(shape)}.")


def as_storage(name: str, tensor: object) -> Tensor:
    if isinstance(tensor, FlexTensor):
        raise TypeError(
            f"`{name}` must be a plain tensor, not {type(tensor).__name__}. Pass `.raw`."
        )
    if not isinstance(tensor, Tensor):
        raise TypeError(f"`{name}` must be a tensor, not {type(tensor).__name__}.")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError(f"`{name}` must be an ordinary dense tensor. Convert it first.")
    return tensor.detach() if tensor.requires_grad else tensor


def _differentiable(decode: Callable[[Any], Tensor]) -> Callable[[Any], Tensor]:
    @wraps(decode)
    def unpack(self: FlexTensor) -> Tensor:
        if _torch.function_mode_is_active():
            return handle_torch_function(unpack, (), self)
        if transforms_are_active():
            return self.__torch_function__(unpack, (), (self,))
        with without_function_rules():
            with torch.no_grad():
                values = decode(self._resolved()).to(self.dtype)
            if values.shape != self.shape:
                raise RuntimeError(
                    f"`unpack()` of a {self._describe()} gave the shape {tuple(values.shape)}. "
                    "Its storage does not fit its shape."
                )
            return straight_through(values, self)

    return unpack


class View(FlexTensor):
    """A view that its owner's type cannot express. It reads as floats; writes reach the owner."""

    def unpack(self) -> Tensor:
        owner = self._owner
        whole = owner.unpack()
        if whole.stride() != owner.stride() or whole.storage_offset():
            whole = whole.new_empty_strided(owner.shape, owner.stride()).copy_(whole)
        return whole.as_strided(*Window.of(self))

    def like(self, values: Tensor) -> Any:
        return self._owner.like(values)

    def _resolved(self) -> Self:
        return self

    def _compact(self) -> Self:
        raise RuntimeError(
            f"A view of a {self._owner._describe()} cannot be saved or deep-copied by itself. "
            "Use the whole tensor, or the view's `unpack()`."
        )

    def _storage(self) -> tuple[Tensor, ...]:
        return self._owner._storage()[:1]

    def _exposed(self, name: str) -> Tensor:
        return self._owner.raw
