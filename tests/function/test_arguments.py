"""Keywords, defaults, containers, and gradients by name."""

from collections import OrderedDict, defaultdict, namedtuple

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import flexgrad as fg


def leaf(*values):
    return torch.tensor(values, dtype=torch.float32, requires_grad=True)


def returning(gradients):
    """A function of six arguments whose backward returns `gradients(grad)`."""

    class Quantize(fg.Function):
        @staticmethod
        def forward(ctx, x, scale, zero=0, low=-8, high=7, *, signed=True):
            ctx.flags = ctx.needs_input_grad
            return x * scale + zero + (0 if signed else 100)

        @staticmethod
        def backward(ctx, grad):
            return gradients(grad)

    return Quantize


def test_one_gradient_by_name_among_six_arguments():
    x, scale = leaf(1, 2), leaf(3, 4)
    returning(lambda g: {"scale": 5 * g}).apply(x, scale).sum().backward()
    assert x.grad is None and scale.grad.tolist() == [5, 5]


def test_keywords_follow_the_order_of_the_signature():
    x, zero = leaf(1.0), leaf(10.0)
    function = returning(lambda g: (2 * g, None, 3 * g, None, None, None))
    y = function.apply(signed=False, zero=zero, scale=2, x=x)
    assert y == 112 and y.grad_fn.flags == (True, False, True, False, False, False)
    y.backward()
    assert (x.grad, zero.grad) == (2, 3)


@pytest.mark.parametrize("count", [2, 4, 6, 9])
def test_trailing_nones_may_be_left_out_or_added(count):
    x = leaf(1.0)
    returning(lambda g: (g, *[None] * (count - 1))).apply(x, 2).backward()
    assert x.grad == 1


@pytest.mark.parametrize(
    ("gradients", "error", "message"),
    [
        (lambda g: g, RuntimeError, r"too few gradients: 1 for the 6 arguments \['x', 'scale'"),
        (lambda g: [g, g], RuntimeError, "too few gradients.*Return a tuple"),
        (lambda g: None, RuntimeError, "too few gradients"),
        (lambda g: (g, g, *[None] * 4, g), RuntimeError, "too many gradients: 7 for the 6"),
        (lambda g: {"scael": g}, ValueError, r"key 'scael'.*\['x', 'scale', 'zero', 'low', 'high'"),
        (lambda g: {"zero": g}, RuntimeError, "`zero`, which is not a tensor"),
        (lambda g: (g, g, 0), RuntimeError, "`zero`, which is not a tensor"),
        (lambda g: {"scale": g.long()}, TypeError, "torch.int64 gradient for `scale`"),
        (lambda g: {"scale": g > 0}, TypeError, "torch.bool gradient for `scale`"),
        (lambda g: {"scale": g * 1j}, TypeError, "complex64 gradient for `scale`"),
        (lambda g: {"x": fg.sign(g)}, TypeError, "type Signs for `x`.*plain float"),
        (lambda g: {"x": fg.wrap(g, (2,))}, TypeError, "type Opaque for `x`"),
        (lambda g: {"x": 1.0}, TypeError, "type float for `x`"),
        (lambda g: {"x": g.numpy()}, TypeError, "type ndarray for `x`"),
        (lambda g: {"x": g.to("meta")}, TypeError, "gradient on meta for `x`"),
    ],
)
def test_bad_gradients(gradients, error, message):
    x, scale = leaf(1, 2), leaf(3, 4)
    y = returning(gradients).apply(x, scale)
    with pytest.raises(error, match=f"`Quantize.backward` returned .*{message}"):
        y.sum().backward()
    assert x.grad is None and scale.grad is None


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((1,), {}, "missing the argument `scale`"),
        ((1, 2), {"x": 1}, "two values for `x`"),
        ((1, 2), {"sined": True}, r"'sined'.*Quantize\.forward.*'signed'"),
        ((1, 2, 3, 4, 5, 6), {}, "positional argument"),
    ],
)
def test_bad_calls(args, kwargs, message):
    with pytest.raises(TypeError, match=message):
        returning(None).apply(*args, **kwargs)


def test_a_required_keyword_only_argument():
    class Scale(fg.Function):
        @staticmethod
        def forward(x, *, by):
            return x * by

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)

        @staticmethod
        def backward(ctx, grad):
            x, by = ctx.saved_tensors
            return grad * by, grad * x

    x, by = leaf(2.0), leaf(3.0)
    Scale.apply(x, by=by).backward()
    assert (x.grad, by.grad) == (3, 2)
    with pytest.raises(TypeError, match="'by'"):
        Scale.apply(x)


def test_star_arguments_by_name():
    class Total(fg.Function):
        @staticmethod
        def forward(ctx, first, *rest, **named):
            assert [spec.shape for spec in ctx.spec("rest")] == [(1,), (1,)]
            assert ctx.spec("cls").requires_grad
            return first + sum(rest) + sum(named.values())

        @staticmethod
        def backward(ctx, grad):
            return {"rest": (2 * grad, 3 * grad), "cls": 4 * grad}

    tensors = [leaf(1.0) for _ in range(4)]
    Total.apply(*tensors[:3], cls=tensors[3]).backward()
    assert [t.grad for t in tensors] == [None, 2, 3, 4]


def nested_map(function, value):
    if isinstance(value, dict):
        return {key: nested_map(function, item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(nested_map(function, item) for item in value)
    return function(value)


nests = st.recursive(
    st.sampled_from(["tensor", "tensor", "constant", 7, None]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(st.sampled_from(["b", "a", 0]), inner, max_size=3)
    ),
    max_leaves=8,
)


@given(nests)
def test_each_tensor_in_a_nest_gets_its_own_gradient(shape):
    leaves = []

    def make(kind):
        if kind == "tensor":
            leaves.append(leaf(len(leaves) + 1))
            return leaves[-1]
        return torch.zeros(1) if kind == "constant" else kind

    class SumOfSquares(fg.Function):
        @staticmethod
        def forward(ctx, start, nest):
            assert ctx.needs_input_grad == (True, bool(leaves))
            ctx.nest, squares = nest, []
            nested_map(lambda t: torch.is_tensor(t) and squares.append(t * t), nest)
            return start + sum(squares)

        @staticmethod
        def backward(ctx, grad):
            return grad, nested_map(lambda t: 2 * t if torch.is_tensor(t) else None, ctx.nest)

    SumOfSquares.apply(leaf(0.0), nested_map(make, shape)).backward()
    assert [t.grad for t in leaves] == [2 * t for t in leaves]


Pair = namedtuple("Pair", "weight count")


@pytest.mark.parametrize(
    "pack",
    [
        lambda t: Pair(t, 3),
        lambda t: OrderedDict({0: t, 1: 3}),
        lambda t: defaultdict(list, {0: t, 1: 3}),
        lambda t: [t, 3],
    ],
)
def test_containers_keep_their_type_and_the_callers_is_untouched(pack):
    signs = fg.sign(torch.tensor([1.0, -1.0])).requires_grad_()
    container = pack(signs)

    class Scale(fg.Function):
        @staticmethod
        def forward(ctx, nest):
            assert type(nest) is type(container) and type(nest[0]) is torch.Tensor
            assert ctx.spec("nest")[0].type is fg.Signs and ctx.spec("nest")[1] is None
            return nest[0] * nest[1]

        @staticmethod
        def backward(ctx, grad):
            return {"nest": {0: 3 * grad} if isinstance(container, dict) else [3 * grad, None]}

    y = Scale.apply(container)
    y.sum().backward()
    assert y.tolist() == [3, -3] and signs.grad.tolist() == [3, 3] and container[0] is signs


def test_tensors_in_a_nested_result_are_tracked():
    class Split(fg.Function):
        @staticmethod
        def forward(ctx, x):
            return {"parts": [x[:1] * 2, x[1:] * 3], "count": 2}

        @staticmethod
        def backward(ctx, grads):
            assert grads["count"] is None
            return torch.cat([grads["parts"][0] * 2, grads["parts"][1] * 3])

    x = leaf(1, 1, 1)
    result = Split.apply(x)
    result["parts"][1].sum().backward()
    assert result["count"] == 2 and x.grad.tolist() == [0, 3, 3]


@pytest.mark.parametrize(
    ("gradient", "message"),
    [
        (lambda g: g, "a Tensor for `nest`. Return a dict with keys among"),
        (lambda g: {"y": g}, r"a dict with the keys \['y'\] for `nest`.*\['xs', 'n'\]"),
        (lambda g: {"xs": [g]}, r"a list of 1 for `nest\['xs'\]`. Return a list or tuple of 2"),
        (lambda g: {"n": g}, r"`nest\['n'\]`, which is not a tensor"),
        (lambda g: {"xs": [g, torch.ones(3)]}, r"shape \(3,\) for `nest\['xs'\]\[1\]`"),
    ],
)
def test_bad_gradients_for_a_container(gradient, message):
    class Add(fg.Function):
        @staticmethod
        def forward(ctx, nest):
            return sum(nest["xs"])

        @staticmethod
        def backward(ctx, grad):
            return (gradient(grad),)

    with pytest.raises(RuntimeError, match=message):
        Add.apply({"xs": [leaf(1.0), leaf(2.0)], "n": 2}).backward()


def test_spec_of_an_unknown_name():
    class Ask(fg.Function):
        @staticmethod
        def forward(ctx, x):
            return ctx.spec("y")

    with pytest.raises(ValueError, match=r"`ctx.spec` was given 'y'.*\['x'\]"):
        Ask.apply(1)
