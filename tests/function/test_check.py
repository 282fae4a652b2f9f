import pytest
import torch

import flexgrad as fg


def masked(fault=None, wrong_value=None):
    """`(x & mask) * scale` on words, with `fault(grads)` applied to the right gradients."""

    class Masked(fg.Function):
        raw = True
        reduce = "mean" if fault == "mean" else None

        @staticmethod
        def forward(ctx, x, mask, scale):
            ctx.save_for_backward(x, mask, scale)
            y = fg.bits(x & mask).unpack() * scale
            return y if wrong_value is None else wrong_value(y)

        @staticmethod
        def backward(ctx, grad):
            x, mask, scale = ctx.saved_tensors
            x, mask = fg.bits(x).unpack(), fg.bits(mask).unpack()
            grads = {"x": grad * mask * scale, "mask": grad * x * scale, "scale": grad * x * mask}
            return grads | (fault(grads) if callable(fault) else {})

    return Masked


def twin(x, mask, scale):
    return x * mask * scale


def inputs(scale=1.5, dtype=torch.float32):
    x, mask = (torch.randint(256, shape, dtype=torch.uint8) for shape in [(16, 2), (2,)])
    tensors = fg.bits(x).to(dtype), fg.bits(mask).to(dtype), torch.tensor(scale, dtype=dtype)
    return tuple(tensor.requires_grad_() for tensor in tensors)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_right_function_passes_and_nothing_is_touched(dtype):
    tensors, state = inputs(dtype=dtype), torch.get_rng_state()
    with torch.no_grad():
        assert fg.gradcheck(masked(), twin, tensors) is True
    assert fg.gradcheck(masked().apply, twin, list(tensors))
    assert all(t.grad is None for t in tensors) and torch.equal(state, torch.get_rng_state())


FAULTS = {
    "sign": (lambda g: {"x": -g["x"]}, r"inputs\[0\].*-1 times"),
    "scale": (lambda g: {"x": 2 * g["x"]}, r"inputs\[0\].* 2 times"),
    "slight scale": (lambda g: {"mask": 1.001 * g["mask"]}, r"inputs\[1\].*1.001 times"),
    "bit order": (lambda g: {"x": g["x"].view(16, 2, 8).flip(-1).view(16, 16)}, r"inputs\[0\]"),
    "word order": (lambda g: {"x": g["x"].view(16, 2, 8).flip(1).view(16, 16)}, r"inputs\[0\]"),
    "transposition": (lambda g: {"x": g["x"].T}, "transpose"),
    "reduction": ("mean", r"inputs\[1\].*0.0625 times"),
    "missing": (lambda g: {"mask": None}, r"inputs\[1\]` from `output` is missing"),
    "zeros": (lambda g: {"x": 0 * g["x"]}, "all zeros"),
    "nan": (lambda g: {"x": g["x"] * torch.nan}, "nan"),
    "one entry": (
        lambda g: {"x": g["x"] + (torch.arange(256) == 37).view(16, 16) * g["x"].max()},
        r"1 of 256 entries, most at index \(2, 5\)",
    ),
}


@pytest.mark.parametrize("scale", [1.5, 1e-9])
@pytest.mark.parametrize("name", FAULTS)
def test_a_wrong_gradient_fails(name, scale):
    fault, message = FAULTS[name]
    with pytest.raises(AssertionError, match=f"The gradient of .*{message}"):
        fg.gradcheck(masked(fault), twin, inputs(scale))


@pytest.mark.parametrize(
    ("wrong_value", "message"),
    [
        (lambda y: y.flip(-1), "The value of `output` differs"),
        (lambda y: y[:3], r"`output` has shape \(3, 16\), but the reference's has \(16, 16\)"),
        (lambda y: (y, y + 1), "returns 2 tensors"),
    ],
)
def test_a_wrong_result_fails(wrong_value, message):
    with pytest.raises(AssertionError, match=message):
        fg.gradcheck(masked(wrong_value=wrong_value), twin, inputs())


def test_tolerances_can_be_widened():
    assert fg.gradcheck(masked(FAULTS["slight scale"][0]), twin, inputs(), rtol=1e-2)


def test_a_detached_result_and_a_gradient_too_many_fail():
    x, y = torch.randn(3, requires_grad=True), torch.randn(3, requires_grad=True)
    with pytest.raises(AssertionError, match="is missing"):
        fg.gradcheck(lambda x: x.detach() * 2, lambda x: x * 2, x)
    with pytest.raises(AssertionError, match=r"gradient of `inputs\[1\]`"):
        fg.gradcheck(torch.add, lambda x, y: x + y.detach(), (x, y))


def test_the_faulty_output_and_nested_input_are_named():
    def fn(nest):
        b = nest["b"]
        return nest["a"] * 2, {"second": b + (b - b.detach())}

    nest = {"a": torch.randn(2, requires_grad=True), "b": torch.randn(2, requires_grad=True)}
    with pytest.raises(
        AssertionError, match=r"`inputs\[0\]\['b'\]` from `output\[1\]\['second'\]`"
    ):
        fg.gradcheck(fn, lambda nest: (nest["a"] * 2, {"second": nest["b"] * 1}), (nest,))


def test_an_integer_that_is_off_by_one_fails_beside_large_ones():
    x = fg.ints([1, 10**6], requires_grad=True)
    with pytest.raises(AssertionError, match=r"value of `output`.*index \(0,\)"):
        fg.gradcheck(lambda i: i + torch.tensor([1, 0]), lambda i: i * 1, x)


class Halve(fg.Function):
    @staticmethod
    def forward(ctx, x):
        return fg.wrap(x.view(torch.int8) // 2, (4,))

    @staticmethod
    def backward(ctx, grad):
        return grad / 2


def test_opaque_inputs_need_twins():
    values = torch.tensor([2, 4, 6, 8], dtype=torch.int8)
    x = fg.wrap(values.view(torch.int32), (4,), requires_grad=True)
    assert fg.gradcheck(Halve, lambda v: v / 2, x, reference_inputs=values.float())
    with pytest.raises(AssertionError, match=r"1\.5 times"):
        fg.gradcheck(Halve, lambda v: v / 3, x, reference_inputs=values.float())
    for twins, message in [
        (None, r"`inputs\[0\]` is opaque.*reference_inputs"),
        (values, "must be a float tensor"),
        (torch.ones(5), r"of shape \(4,\)"),
        ((torch.ones(4), torch.ones(4)), "one twin for each"),
    ]:
        with pytest.raises(ValueError, match=message):
            fg.gradcheck(Halve, lambda v: v / 2, x, reference_inputs=twins)


def test_a_check_that_could_not_fail_is_refused():
    with pytest.raises(ValueError, match="requires grad"):
        fg.gradcheck(torch.sin, torch.sin, torch.ones(2))
    with pytest.raises(ValueError, match="No output of `reference` has a gradient"):
        fg.gradcheck(torch.detach, torch.detach, torch.ones(2, requires_grad=True))


def test_it_checks_inside_inference_mode():
    x = torch.randn(3, requires_grad=True)
    with torch.inference_mode():
        assert fg.gradcheck(lambda x: x + x, lambda x: 2 * x, x)
        with pytest.raises(AssertionError, match="gradient"):
            fg.gradcheck(lambda x: x + x.detach(), lambda x: 2 * x, x)
