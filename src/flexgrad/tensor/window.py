"""Where a view's entries lie within the tensor that owns the storage."""

from typing import NamedTuple

from torch import Tensor

from .._torch import is_symbolic, without_function_rules


class Window(NamedTuple):
    """The arguments of `as_strided` that give a view, counted in values and not in words."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Window":
        with without_function_rules():
            return cls(tuple(tensor.shape), tensor.stride(), tensor.storage_offset())  # type: ignore[arg-type]

    @property
    def end(self) -> int:
        """One past the last position that the window covers; 0 if it is empty."""
        if 0 in self.shape:
            return 0
        return (
            self.offset
            + 1
            + sum((n - 1) * s for n, s in zip(self.shape, self.strides, strict=True))
        )

    @property
    def repeats_entries(self) -> bool:
        return any(n > 1 and s == 0 for n, s in zip(self.shape, self.strides, strict=True))

    def with_last(self, dim: int) -> "Window":
        """Move `dim` to the end. A 0-dim window becomes one row of one entry."""
        if not self.shape:
            return Window((1,), (1,), self.offset)
        return Window(moved_last(self.shape, dim), moved_last(self.strides, dim), self.offset)


def moved_last(sizes: tuple[int, ...], dim: int) -> tuple[int, ...]:
    return (*sizes[:dim], *sizes[dim + 1 :], sizes[dim])


def entries(raw: Tensor, window: Window) -> Tensor:
    """The window of a plain tensor, counted from its first entry. In a compiled graph, a copy."""
    if not is_symbolic(raw):
        return raw.as_strided(window.shape, window.strides, raw.storage_offset() + window.offset)
    return raw if _is_whole(raw, window) else _memory(raw).as_strided(*window)


def set_entries(raw: Tensor, window: Window, values: Tensor) -> None:
    if not is_symbolic(raw) or _is_whole(raw, window):
        entries(raw, window).copy_(values)
    else:
        memory = _memory(raw)
        memory.as_strided(*window).copy_(values)
        raw.copy_(memory.as_strided(raw.shape, raw.stride()))


def _is_whole(raw: Tensor, window: Window) -> bool:
    return window == (tuple(raw.shape), raw.stride(), 0)


def _memory(raw: Tensor) -> Tensor:
    """A copy that starts at offset 0. A graph is run again on inputs that have other offsets."""
    once = raw[tuple(slice(1 if stride == 0 else None) for stride in raw.stride())]
    memory = raw.new_zeros(Window(tuple(raw.shape), raw.stride(), 0).end)
    memory.as_strided(once.shape, raw.stride()).copy_(once)
    return memory
