"""Checking a function on packed storage against a twin that keeps one float per value."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..tensor import FlexTensor, Opaque, plain
from .nests import outline_of, specs_in, substitute


class _Run:
    """One side of the check. It runs on copies, to leave the user's tensors and `.grad` alone."""

    def __init__(self, function: Any, inputs: tuple[Any, ...], wanted: Sequence[bool]) -> None:
        tensors: list[Tensor] = []
        outline = outline_of(inputs, tensors)
        leaves = [t.detach().requires_grad_(want) for t, want in zip(tensors, wanted, strict=True)]
        self.leaves = [leaf for leaf in leaves if leaf.requires_grad]
        self.outputs: list[Tensor] = []
        with torch.enable_grad():
            arguments = substitute(inputs, outline, (leaf.clone() for leaf in leaves))
            call = getattr(function, "apply", function) if isinstance(function, type) else function
            result = outline_of(call(*arguments), self.outputs)
        self.labels = [label for label, _ in specs_in(result, "output")]

    def gradients(self, upstream: dict[int, Tensor]) -> Sequence[Tensor | None]:
        used = [index for index in upstream if self.outputs[index].requires_grad]
        if not used:
            return [None] * len(self.leaves)
        outputs = [self.outputs[index] for index in used]
        grads = [upstream[i].to(self.outputs[i].device, self.outputs[i].dtype) for i in used]
        return torch.autograd.grad(
            outputs, self.leaves, grads, retain_graph=True, allow_unused=True
        )


def _as_tuple(inputs: Any) -> tuple[Any, ...]:
    return tuple(inputs) if isinstance(inputs, (tuple, list)) else (inputs,)


def _twin_inputs(inputs: tuple[Any, ...], given: Any) -> tuple[tuple[Any, ...], list[Tensor]]:
    source = inputs if given is None else _as_tuple(given)
    tensors: list[Tensor] = []
    outline = outline_of(source, tensors)
    for label, spec in specs_in(outline, "inputs" if given is None else "reference_inputs"):
        if issubclass(spec.type, Opaque):
            raise ValueError(
                f"`{label}` is opaque, so its values are unknown. Pass `reference_inputs`, with a "
                f"float tensor of shape {tuple(spec.shape)} in its place."
            )
    twins = [plain(tensor.detach()) for tensor in tensors]
    return substitute(source, outline, iter(twins)), twins


def _default_tolerance(tensors: Iterable[Tensor]) -> float:
    dtypes = [t.dtype for t in tensors if t.dtype.is_floating_point or t.dtype.is_complex]
    eps = max(torch.finfo(dtype).eps for dtype in dtypes)
    return 1e-9 if eps < 1e-10 else max(1e-5, 4 * eps)


def _diagnosis(actual: Tensor, expected: Tensor, matches: Callable[[Tensor], bool]) -> str:
    if not actual.any():
        return " It is all zeros."
    factor = ((actual * expected.conj()).sum() / expected.abs().square().sum()).real.item()
    if matches(actual / factor):
        return f" It is {factor:.4g} times the reference's."
    if actual.dim() > 1 and actual.shape[-1] == actual.shape[-2] and matches(actual.mT):
        return " It is the transpose of the reference's."
    return ""


def _compare(what: str, actual: Tensor, expected: Tensor, rtol: float, atol: float | None) -> None:
    wide = torch.complex128 if actual.is_complex() or expected.is_complex() else torch.float64
    actual, expected = (t.detach().to_dense().cpu().to(wide) for t in (actual, expected))
    if expected.numel() == 0:
        return
    if atol is None:  # relative to the largest entry, so that small gradients are checked too
        atol = rtol * expected.abs().nan_to_num(posinf=0).max().item()

    def close(candidate: Tensor) -> Tensor:
        return torch.isclose(candidate, expected, rtol=rtol, atol=atol)

    wrong = ~close(actual)
    if wrong.any():
        error = (actual - expected).abs().nan_to_num(nan=torch.inf).where(wrong, 0)
        worst = tuple(int(i) for i in torch.unravel_index(error.argmax(), error.shape))
        raise AssertionError(
            f"{what} differs from the reference's in {int(wrong.sum())} of {wrong.numel()} "
            f"entries, most at index {worst}: {actual[worst].item():.6g}, against "
            f"{expected[worst].item():.6g}."
            + _diagnosis(actual, expected, lambda candidate: bool(close(candidate).all()))
        )


def _compare_outputs(ours: _Run, theirs: _Run, rtol: float, atol: float | None) -> None:
    if len(ours.outputs) != len(theirs.outputs):
        raise AssertionError(
            f"`fn` returns {len(ours.outputs)} tensors, but `reference` {len(theirs.outputs)}."
        )
    for label, actual, expected in zip(ours.labels, ours.outputs, theirs.outputs, strict=True):
        if actual.shape != expected.shape:
            raise AssertionError(
                f"`{label}` has shape {tuple(actual.shape)}, but the reference's has "
                f"{tuple(expected.shape)}."
            )
        if not isinstance(actual, Opaque):
            # Stored and integer values are exact, so one that is off by one must not pass.
            exact = isinstance(actual, FlexTensor) or not (
                actual.is_floating_point() or actual.is_complex()
            )
            slack = 0.0 if exact and atol is None else atol
            _compare(f"The value of `{label}`", plain(actual), plain(expected), rtol, slack)


@torch.inference_mode(False)
def gradcheck(
    fn: Any,
    reference: Any,
    inputs: Any,
    *,
    reference_inputs: Any = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> bool:
    """Compare the values and gradients of `fn(*inputs)` with those of a float-per-value twin.

    `fn` and `reference` are callables or Function classes. `reference` gets the inputs unpacked,
    or `reference_inputs`, which opaque inputs need. Every input that requires grad is checked,
    with random upstream gradients. `rtol` defaults to a bound for the narrowest dtype in use, and
    `atol` to `rtol` times the largest expected entry.

    Returns `True`, or raises `AssertionError` with where the two differ.
    """
    inputs = _as_tuple(inputs)
    tensors: list[Tensor] = []
    specs = specs_in(outline_of(inputs, tensors), "inputs")
    wanted = [spec.requires_grad for _, spec in specs]
    if not any(wanted):
        raise ValueError("No tensor in `inputs` requires grad. Set `requires_grad=True` on one.")
    twin_inputs, twins = _twin_inputs(inputs, reference_inputs)
    if len(twins) != len(tensors):
        raise ValueError(
            f"`inputs` holds {len(tensors)} tensors, but `reference_inputs` {len(twins)}. "
            "Give one twin for each, in the same order."
        )
    for (label, spec), twin in zip(specs, twins, strict=True):
        is_float = twin.is_floating_point() or twin.is_complex()
        if spec.requires_grad and not (twin.shape == spec.shape and is_float):
            raise ValueError(
                f"The twin of `{label}` in `reference_inputs` is {twin.dtype} of shape "
                f"{tuple(twin.shape)}. It must be a float tensor of shape {tuple(spec.shape)}."
            )

    ours, theirs = _Run(fn, inputs, wanted), _Run(reference, twin_inputs, wanted)
    if rtol is None:
        rtol = _default_tolerance([*ours.leaves, *ours.outputs, *theirs.leaves, *theirs.outputs])
    _compare_outputs(ours, theirs, rtol, atol)
    if not any(output.requires_grad for output in theirs.outputs):
        raise ValueError(
            "No output of `reference` has a gradient, so there is none to compare with. Write it "
            "in differentiable float ops, such as `a * b` for AND."
        )

    generator = torch.Generator().manual_seed(0)
    upstream = {
        index: torch.randn(
            output.shape,
            dtype=torch.complex128 if output.is_complex() else torch.float64,
            generator=generator,
            device="cpu",
        )
        for index, output in enumerate(ours.outputs)
    }
    # Each output alone tells where a fault is; all together, whether their gradients add up.
    trials = {f"`{ours.labels[index]}`": {index: grad} for index, grad in upstream.items()}
    if len(upstream) > 1:
        trials["all outputs together"] = upstream
    labels = [label for label, spec in specs if spec.requires_grad]
    for source, grads in trials.items():
        pairs = zip(labels, ours.gradients(grads), theirs.gradients(grads), strict=True)
        for label, actual, expected in pairs:
            what = f"The gradient of `{label}` from {source}"
            if actual is not None:
                expected = torch.zeros_like(actual) if expected is None else expected
                _compare(what, actual, expected, rtol, atol)
            elif expected is not None and expected.to_dense().any():
                raise AssertionError(f"{what} is missing, but the reference has one.")
    return True
