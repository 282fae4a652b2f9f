"""Stock Functions as people write them, each run on both base classes and compared."""

import gc
import weakref
from collections import namedtuple

import numpy as np
import pytest
import torch
import torch.autograd.forward_ad as fwad
import torch.nn.functional as F
from torch.autograd.function import once_differentiable
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import flexgrad as fg

STOCK = torch.autograd.Function
PORTS = []


def port(define):
    """`define(base)` returns a callable and its arguments."""
    PORTS.append(pytest.param(define, id=define.__name__))
    return define


def leaf(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


@port
def linear_with_optional_bias(base):
    class Linear(base):
        @staticmethod
        def forward(ctx, x, weight, bias=None):
            ctx.save_for_backward(x, weight, bias)
            return F.linear(x, weight, bias)

        @staticmethod
        def backward(ctx, grad):
            x, weight, bias = ctx.saved_tensors
            return (
                grad @ weight if ctx.needs_input_grad[0] else None,
                grad.T @ x if ctx.needs_input_grad[1] else None,
                grad.sum(0) if bias is not None and ctx.needs_input_grad[2] else None,
            )

    def run(x, w, b):
        return Linear.apply(x, w), Linear.apply(x, w, b), Linear.apply(x.detach(), w, None)

    return run, (leaf(4, 3), leaf(5, 3), leaf(5))


@port
def gradient_reversal(base):
    class Reverse(base):
        def forward(self, x, strength=2.0):  # the old spelling: no decorator, and `self`
            self.strength = strength
            return x.view_as(x)

        def backward(self, grad):
            return -self.strength * grad

    return Reverse.apply, (leaf(3),)


@port
def identity_that_returns_its_inputs(base):
    class Identity(base):
        @staticmethod
        def forward(ctx, *tensors):
            return tensors

        @staticmethod
        def backward(ctx, *grads):
            return tuple(2 * grad for grad in grads)

    return lambda x, y: (*Identity.apply(x, y, x), *Identity.apply(y)), (leaf(3), leaf(2, 2))


@port
def saves_its_output(base):
    class Exp(base):
        @staticmethod
        def forward(x):
            return x.exp()

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(output)

        @staticmethod
        def vjp(ctx, grad):
            return grad * ctx.saved_tensors[0]

    return Exp.apply, (leaf(3),)


@port
def setup_context_with_defaults_and_an_intermediate(base):
    class Power(base):
        @staticmethod
        def forward(x, power=3):
            return x**power, power * x ** (power - 1)

        @staticmethod
        def setup_context(ctx, inputs, output):
            x, ctx.power = inputs
            ctx.save_for_backward(x, output[1])

        @staticmethod
        def backward(ctx, grad, grad_slope):
            (x, slope), n = ctx.saved_tensors, ctx.power
            return grad * slope + grad_slope * n * (n - 1) * x ** (n - 2), None

    return lambda x: (Power.apply(x)[0], *Power.apply(x, 4)), (leaf(3),)


@port
def sort_with_constant_indices(base):
    class Sort(base):
        @staticmethod
        def forward(ctx, x):
            values, order = x.sort()
            positive = values > 0
            ctx.mark_non_differentiable(order)
            ctx.save_for_backward(order)
            return values, order, positive, "sorted", None

        @staticmethod
        def backward(ctx, grad, grad_order, grad_positive, *others):
            assert others == (None, None)
            assert not grad_order.any() and not grad_positive.any()
            return torch.zeros_like(grad).scatter(0, ctx.saved_tensors[0], grad)

    return Sort.apply, (leaf(5),)


@port
def in_place(base):
    class Relu(base):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x)
            ctx.save_for_backward(x.clamp_(min=0))
            return x

        @staticmethod
        def backward(ctx, grad):
            return grad * (ctx.saved_tensors[0] > 0)

    def run(x):
        whole, other = x * 1, x * 2
        assert Relu.apply(whole) is whole
        return whole, other

    return run, (leaf(6),)


@port
def unmaterialized_gradients(base):
    class Pair(base):
        @staticmethod
        def forward(ctx, x):
            ctx.set_materialize_grads(False)
            return x + 1, x * 2

        @staticmethod
        def backward(ctx, first, second):
            assert first is None
            return second * 2

    return lambda x: Pair.apply(x)[1], (leaf(3),)


@port
def broadcast_left_to_the_engine(base):
    class Multiply(base):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            return a * b

        @staticmethod
        def backward(ctx, grad):
            a, b = ctx.saved_tensors
            return grad * b, grad * a, None, None

    return Multiply.apply, (leaf(4, 1, 3), leaf(2, 1))


@port
def through_numpy_with_junk_for_the_labels(base):
    class Loss(base):
        @staticmethod
        def forward(ctx, x, labels, options):
            ctx.slope = np.cos(x.detach().numpy()) * options["weight"]
            return x.new_tensor(np.sin(x.detach().numpy()).sum() * options["weight"])

        @staticmethod
        def backward(ctx, grad):
            return (grad * torch.from_numpy(ctx.slope)).float(), torch.zeros(7).long(), None

    return Loss.apply, (leaf(3), torch.arange(3), {"weight": 2.0, "sizes": [(1, 2), torch.Size()]})


@port
def recomputation_with_varargs(base):
    class Recompute(base):
        @staticmethod
        def forward(ctx, function, *args):
            ctx.function = function
            ctx.save_for_backward(*args)
            return function(*args)

        @staticmethod
        def backward(ctx, *grads):
            assert ctx.needs_input_grad == (False, True, True)
            args = [t.detach().requires_grad_() for t in ctx.saved_tensors]
            with torch.enable_grad():
                torch.autograd.backward(ctx.function(*args), grads)
            return None, *(t.grad for t in args)

    return Recompute.apply, (lambda a, b: (a * b, a.sin()), leaf(3), leaf(3))


@port
def backward_is_another_function(base):
    class Square(base):
        @classmethod
        def forward(cls, ctx, x):
            ctx.save_for_backward(x)
            return cls.compute(x)

        @staticmethod
        def compute(x):
            return x * x

        @classmethod
        def backward(cls, ctx, grad):
            return Slope.apply(grad, *ctx.saved_tensors)

    class Slope(base):
        @staticmethod
        def forward(ctx, grad, x):
            ctx.save_for_backward(grad, x)
            return 2 * grad * x

        @staticmethod
        def backward(ctx, outer):
            grad, x = ctx.saved_tensors
            return 2 * outer * x, 2 * outer * grad

    class Doubled(Square):
        @classmethod
        def apply(cls, x):
            return super().apply(2 * x)

    return lambda x: (Square.apply(x), Doubled.apply(x)), (leaf(3),)


@port
def decorated_without_wraps(base):
    def contiguous(method):
        def wrapper(ctx, *args, **kwargs):
            return method(ctx, *(a.contiguous() if torch.is_tensor(a) else a for a in args))

        return wrapper

    class Scale(base):
        @staticmethod
        @contiguous
        def forward(ctx, x, factor):
            ctx.spec = factor  # a user's own attribute of that name
            return x * factor

        @staticmethod
        @contiguous
        def backward(ctx, grad):
            return grad * ctx.spec, None

    return lambda x: Scale.apply(x.T, 3), (leaf(2, 3),)


@port
def complex_numbers(base):
    class Fourier(base):
        @staticmethod
        def forward(ctx, x):
            return torch.fft.fft(x)

        @staticmethod
        def backward(ctx, grad):
            return torch.fft.ifft(grad, norm="forward")

    return Fourier.apply, (leaf(4, dtype=torch.complex128),)


@port
def sparse_gradient(base):
    class Lookup(base):
        @staticmethod
        def forward(ctx, table, ids):
            ctx.ids, ctx.size = ids, table.shape
            return table[ids]

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            sparse = torch.sparse_coo_tensor(ctx.ids[None], grad, ctx.size, check_invariants=True)
            return sparse, None

    return Lookup.apply, (leaf(5, 2), torch.tensor([3, 0]))


@port
def mutable_cache_argument(base):
    class Cached(base):
        @staticmethod
        def forward(ctx, x, cache):
            cache["calls"] += 1
            cache["seen"].append(x.detach())
            return x * cache["scale"]

        @staticmethod
        def backward(ctx, grad):
            return grad * 3, None

    def run(x):
        cache = {"calls": 0, "seen": [], "scale": torch.tensor(3.0)}
        return Cached.apply(Cached.apply(x, cache), cache), cache["calls"], len(cache["seen"])

    return run, (leaf(3),)


@port
def inside_a_checkpoint(base):
    function, args = linear_with_optional_bias(base)
    return lambda *inputs: checkpoint(function, *inputs, use_reentrant=False), args


def observe(define, base, create_graph=False):
    torch.manual_seed(0)
    function, args = define(base)
    outputs = function(*args)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    tensors = [out for out in outputs if torch.is_tensor(out)]
    leaves = [arg for arg in args if torch.is_tensor(arg) and arg.requires_grad]
    loss = sum((out * torch.randn_like(out)).abs().square().sum() for out in tensors if out.grad_fn)
    grads = torch.autograd.grad(loss, leaves, create_graph=create_graph)
    if create_graph:
        grads = torch.autograd.grad(sum(grad.abs().square().sum() for grad in grads), leaves)
    facts = [(type(out), out.requires_grad, type(out.grad_fn).__name__) for out in tensors]
    return tensors, grads, facts + [out for out in outputs if not torch.is_tensor(out)]


@pytest.mark.parametrize("define", PORTS)
def test_a_port_is_a_change_of_base_class(define):
    ours, stock = observe(define, fg.Function), observe(define, STOCK)
    assert_close(ours[:2], stock[:2], rtol=0, atol=0)
    assert ours[2] == stock[2]


@pytest.mark.parametrize(
    "define",
    [
        linear_with_optional_bias,
        saves_its_output,
        setup_context_with_defaults_and_an_intermediate,
        broadcast_left_to_the_engine,
        backward_is_another_function,
        in_place,
    ],
)
def test_double_backward(define):
    assert_close(observe(define, fg.Function, True)[1], observe(define, STOCK, True)[1])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("define", PORTS)
def test_without_gradients(define, mode):
    results = []
    for base in (fg.Function, STOCK):
        torch.manual_seed(0)
        function, args = define(base)
        with mode():
            outputs = function(*args)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        results.append([out for out in outputs if torch.is_tensor(out)])
    assert_close(*results)


class Square(fg.Function):
    @staticmethod
    def forward(ctx, x, scale=1.0):
        ctx.save_for_backward(x)
        ctx.save_for_forward(x)
        ctx.note = "kept"
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]

    @staticmethod
    def jvp(ctx, tangent):
        return 2 * tangent * ctx.saved_tensors[0]


def test_torchs_own_checks_of_both_modes_pass():
    assert torch.autograd.gradcheck(Square.apply, leaf(3), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(Square.apply, leaf(3))


def test_jvp_sees_and_returns_containers():
    class Products(fg.Function):
        @staticmethod
        def forward(ctx, factor, pair):
            ctx.factor = factor
            return "label", {"sum": factor * (pair[0] + pair[1]), "first": pair[0] * 2}

        @staticmethod
        def jvp(ctx, _, pair):
            return None, {"sum": ctx.factor * (pair[0] + pair[1]), "first": pair[0] * 2}

    with fwad.dual_level():
        pair = [fwad.make_dual(torch.ones(1), torch.tensor([t])) for t in (1.0, 10.0)]
        _, result = Products.apply(3, pair)
        assert fwad.unpack_dual(result["sum"]).tangent == 33
        assert fwad.unpack_dual(result["first"]).tangent == 2


def test_ctx_is_the_graph_node():
    node = Square.apply(leaf(2)).grad_fn
    assert (type(node).__name__, node.note) == ("SquareBackward", "kept")


def test_a_write_to_a_saved_tensor_is_noticed():
    x = leaf(3) * 1
    y = Square.apply(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_saved_tensors_pass_through_hooks_and_nothing_else_holds_them():
    source = leaf(3)
    x = source * 1
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.tolist(), torch.DoubleTensor):
        y = Square.apply(x)
    alive = weakref.ref(x)
    del x
    assert alive() is None
    y.sum().backward()
    assert_close(source.grad, 2 * source.detach())


def test_a_graph_is_freed_without_the_cycle_collector():
    gc.disable()
    try:
        y = saves_its_output(fg.Function)[0](leaf(3))
        node, output = weakref.ref(y.grad_fn), weakref.ref(y)
        del y
        assert node() is None and output() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("as_dict", [False, True])
def test_once_differentiable(as_dict):
    class Once(Square):
        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            grad = 2 * grad * ctx.saved_tensors[0]
            return {"x": grad} if as_dict else grad

    x = leaf(3)
    (grad,) = torch.autograd.grad(Once.apply(x).square().sum(), x, create_graph=True)
    assert_close(grad, 4 * x**3)
    with pytest.raises(RuntimeError, match="once_differentiable"):
        grad.sum().backward()


@pytest.mark.parametrize("cast", [None, torch.float32, torch.bfloat16])
def test_autocast_decorators(cast):
    def run(base):
        class Product(base):
            @staticmethod
            @torch.amp.custom_fwd(device_type="cpu", cast_inputs=cast)
            def forward(ctx, a, b):
                ctx.save_for_backward(a, b)
                return a @ b

            @staticmethod
            @torch.amp.custom_bwd(device_type="cpu")
            def backward(ctx, grad):
                a, b = ctx.saved_tensors
                return grad @ b.T, a.T @ grad

        torch.manual_seed(0)
        a, b = leaf(2, 3, dtype=torch.float32), leaf(3, 4, dtype=torch.bfloat16)
        with torch.autocast("cpu"):
            y = Product.apply(a, b)
        return y, torch.autograd.grad(y.sum(), (a, b))

    assert_close(run(fg.Function), run(STOCK), rtol=0, atol=0)


def test_a_named_tuple_result_keeps_its_fields():
    Result = namedtuple("Result", "double triple")

    class Both(fg.Function):
        @staticmethod
        def forward(ctx, x):
            return Result(2 * x, 3 * x)

        @staticmethod
        def backward(ctx, double, triple):
            return 2 * double + 3 * triple

    x = leaf(1)
    Both.apply(x).triple.backward()
    assert x.grad == 3


def test_missing_methods_are_named():
    class Nothing(fg.Function):
        pass

    class OnlyForward(fg.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

    with pytest.raises(NotImplementedError, match=r"`Nothing` must define .* `forward`"):
        Nothing.apply(leaf(1))
    with pytest.raises(NotImplementedError, match=r"`OnlyForward` must define .* `backward`"):
        OnlyForward.apply(leaf(1)).backward()
    with pytest.raises(RuntimeError, match=r"OnlyForward\.apply"):
        OnlyForward()(leaf(1))
