import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import flexgrad as fg


def subtract_bias(rule, base=fg.Function):
    class SubtractBias(base):
        reduce = rule

        @staticmethod
        def forward(ctx, x, bias):
            return x - bias

        @staticmethod
        def backward(ctx, grad):
            return grad, -grad

    return SubtractBias


def bias_gradient(rule, x_shape=(5,), bias_shape=(), upstream=None, dtype=torch.float32):
    x = torch.zeros(x_shape, dtype=dtype, requires_grad=True)
    bias = torch.zeros(bias_shape, dtype=dtype, requires_grad=True)
    y = subtract_bias(rule).apply(x, bias)
    y.backward(torch.ones_like(y) if upstream is None else upstream)
    return bias.grad


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (None, -5),
        ("sum", -5),
        ("mean", -1),
        ({"bias": "mean"}, -1),
        ({"x": "strict"}, -5),
        (lambda grad, shape: 2 * grad.sum(0), -10),
        ({"bias": lambda grad, shape: grad[0].expand(shape) * 3}, -3),
    ],
)
def test_a_scalar_bias(rule, expected):
    assert bias_gradient(rule) == expected


@pytest.mark.parametrize("rule", ["strict", {"bias": "strict"}])
def test_strict_names_the_class_the_argument_the_shapes_the_fix_and_the_call(rule):
    with pytest.raises(RuntimeError) as caught:
        bias_gradient(rule)
    message = str(caught.value)
    assert "`SubtractBias.backward` returned a gradient of shape (5,) for `bias`" in message
    assert "which has shape ()" in message and 'reduce = {"bias": "sum"}' in message
    assert f"{__file__}:{bias_gradient.__code__.co_firstlineno + 3}" in message


@given(st.lists(st.tuples(st.integers(1, 3), st.booleans()), max_size=4), st.integers(0, 4))
def test_sum_and_mean_against_a_loop(dims, dropped):
    shape = [size for size, _ in dims]
    bias_shape = [1 if broadcast else size for size, broadcast in dims][dropped:]
    upstream = torch.randn(shape)
    total, count = torch.zeros(bias_shape), torch.zeros(bias_shape)
    for index in itertools.product(*map(range, shape)):
        target = tuple(i % n for i, n in zip(index[dropped:], bias_shape, strict=True))
        total[target] -= upstream[index]
        count[target] += 1
    assert_close(bias_gradient(None, shape, bias_shape, upstream), total)
    assert_close(bias_gradient("sum", shape, bias_shape, upstream), total)
    assert_close(bias_gradient("mean", shape, bias_shape, upstream), total / count)


def test_the_mean_of_an_empty_batch_is_zero():
    assert bias_gradient("mean", (0, 2), (2,)).tolist() == [0, 0]


def test_a_half_mean_does_not_overflow():
    assert bias_gradient("mean", (70_000,), (), dtype=torch.float16) == -1


def test_the_mean_can_be_differentiated_again():
    bias, upstream = torch.zeros((), requires_grad=True), torch.ones(4, requires_grad=True)
    y = subtract_bias("mean").apply(torch.zeros(4), bias)
    torch.autograd.grad(y, bias, upstream, create_graph=True)[0].backward()
    assert upstream.grad.tolist() == [-0.25] * 4


def mistaken(shape, rule=None, base=fg.Function):
    class Mistaken(base):
        reduce = rule

        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, grad):
            return torch.ones(shape)

    x = torch.zeros(3, requires_grad=True)
    Mistaken.apply(x).sum().backward()
    return x.grad.tolist()


def test_a_stray_dim_is_an_error_where_stock_sums_it():
    assert mistaken((2, 3), base=torch.autograd.Function) == mistaken((2, 3), "sum") == [2, 2, 2]
    with pytest.raises(RuntimeError, match=r"shape \(2, 3\) for `x`, which has shape \(3,\)"):
        mistaken((2, 3))


@pytest.mark.parametrize("rule", [None, "sum", "mean"])
@pytest.mark.parametrize("shape", [(), (1,), (4,), (3, 1), (0,)])
def test_no_named_rule_fits_a_shape_that_the_input_does_not_broadcast_to(shape, rule):
    with pytest.raises(RuntimeError, match="does not broadcast"):
        mistaken(shape, rule)


def test_a_function_may_fit_any_shape_but_must_return_the_right_one():
    assert mistaken((6,), lambda grad, shape: grad.view(*shape, 2).sum(1)) == [2, 2, 2]
    with pytest.raises(RuntimeError, match=r"`reduce` function returned shape \(6,\)"):
        mistaken((6,), lambda grad, shape: grad)
    with pytest.raises(RuntimeError, match="`reduce` function returned None"):
        mistaken((6,), lambda grad, shape: None)
    with pytest.raises(TypeError, match="int64 gradient"):
        mistaken((6,), lambda grad, shape: grad[:3].long())


@pytest.mark.parametrize(
    ("rule", "error", "message"),
    [
        ({"bais": "mean"}, ValueError, r"key 'bais'.*SubtractBias\.forward.*\['x', 'bias'\]"),
        ({"ctx": "mean"}, ValueError, "key 'ctx'"),
        ("average", ValueError, "unknown rule 'average'"),
        ({"bias": "max"}, ValueError, "unknown rule 'max'"),
        (True, TypeError, "unknown rule True"),
        (["sum"], TypeError, "unknown rule"),
    ],
)
def test_a_bad_rule_is_refused_when_the_class_is_defined(rule, error, message):
    with pytest.raises(error, match=message):
        subtract_bias(rule)


def test_a_rule_is_inherited_and_reaches_into_containers():
    class Averaging(fg.Function):
        reduce = {"biases": "mean"}

    class AddAll(Averaging):
        @staticmethod
        def forward(ctx, x, biases):
            return x + sum(biases)

        @staticmethod
        def backward(ctx, grad):
            return None, [grad, grad]

    biases = [torch.zeros(shape, requires_grad=True) for shape in [(), (2, 1)]]
    AddAll.apply(torch.zeros(2, 3), biases).backward(torch.arange(6.0).view(2, 3))
    assert biases[0].grad == 2.5 and biases[1].grad.tolist() == [[1], [4]]
