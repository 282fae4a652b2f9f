"""Custom functions under torch.func and torch.compile."""

import pytest
import torch
from torch import func
from torch.testing import assert_close

import flexgrad as fg


def scaled_sine(base, batching):
    class ScaledSine(base):
        generate_vmap_rule = batching == "generated"

        @staticmethod
        def forward(x, scale, power=1):
            return x.sin() * scale**power

        @staticmethod
        def setup_context(ctx, inputs, output):
            x, scale, _ = inputs
            ctx.save_for_backward(x, scale)
            ctx.save_for_forward(x, scale)

        @staticmethod
        def backward(ctx, grad):
            x, scale = ctx.saved_tensors
            _, wanted, _ = ctx.needs_input_grad
            return grad * x.cos() * scale, grad * x.sin() if wanted else None, None

        @staticmethod
        def jvp(ctx, x_tangent, scale_tangent, _):
            x, scale = ctx.saved_tensors
            return x_tangent * x.cos() * scale + scale_tangent * x.sin()

    class WithRule(ScaledSine):
        @staticmethod
        def vmap(info, in_dims, x, scale, power):
            assert in_dims[1:] == (None, None)
            return WithRule.apply(x.movedim(in_dims[0], 0), scale, power), 0

    return ScaledSine if batching == "generated" else WithRule


def total(f):
    return lambda *args: f(*args).square().sum()


TRANSFORMS = {
    "grad": lambda f: func.grad(total(f), (0, 1)),
    "grad of grad": lambda f: func.grad(total(func.grad(total(f))), (0, 1)),
    "vmap": lambda f: func.vmap(f, (1, None)),
    "vmap of vmap": lambda f: func.vmap(func.vmap(f, (0, None)), (0, None)),
    "vmap of grad": lambda f: func.vmap(func.grad(total(f), (0, 1)), (0, None)),
    "grad of vmap": lambda f: func.grad(total(func.vmap(f, (1, None))), (0, 1)),
    "jacrev": lambda f: func.jacrev(f, (0, 1)),
    "jacfwd": lambda f: func.jacfwd(f, (0, 1)),
    "hessian": lambda f: func.hessian(total(f)),
}


@pytest.mark.parametrize("batching", ["generated", "rule"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_match_plain_ops(name, batching):
    transform, args = TRANSFORMS[name], (torch.randn(2, 3), torch.tensor(1.5))
    expected = transform(lambda x, scale: x.sin() * scale)(*args)
    assert_close(transform(scaled_sine(fg.Function, batching).apply)(*args), expected)


class AddBiases(fg.Function):
    reduce = {"biases": "mean"}
    generate_vmap_rule = True

    @staticmethod
    def forward(x, biases, *, gain=1.0):
        return {"y": gain * x + biases[0] + biases[1], "gain": gain}

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.gain = output["gain"]

    @staticmethod
    def backward(ctx, grads):
        assert ctx.spec("biases")[0].shape == ()
        return {"x": ctx.gain * grads["y"], "biases": [grads["y"], 2 * grads["y"]]}


def biased_loss(x, first, second):
    return AddBiases.apply(x, biases=[first, second], gain=3.0)["y"].square().sum() / 2


def expected_gradients(x):
    return 9 * x, 3 * x.mean(-1), 6 * x.mean(-1)


def test_per_sample_gradients_follow_reduce_and_containers():
    x, zero = torch.randn(4, 5), torch.zeros(())
    grads = func.vmap(func.grad(biased_loss, (0, 1, 2)), (0, None, None))(x, zero, zero.clone())
    assert_close(grads, expected_gradients(x))


def test_a_numpy_function_in_the_backward_of_vjp():
    class Times(fg.Function):
        @staticmethod
        def forward(a, b):
            assert a.data_ptr() and b.data_ptr()
            return torch.from_numpy(a.detach().numpy() * b.detach().numpy())

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)

        @staticmethod
        def backward(ctx, grad):
            return tuple(Times.apply(grad, other) for other in reversed(ctx.saved_tensors))

    a, b = torch.randn(2, 3)
    assert_close(func.vjp(Times.apply, a, b)[1](torch.ones(3)), (b, a))


def test_a_function_that_takes_ctx_is_told_what_it_lacks():
    class Old(fg.Function):
        @staticmethod
        def forward(ctx, x):
            return x

    with pytest.raises(RuntimeError, match="`Old` must define `setup_context`"):
        func.grad(Old.apply)(torch.ones(()))


def sort(mark):
    class Sort(fg.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(x):
            return tuple(x.sort())

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(output[1])
            if mark:
                ctx.mark_non_differentiable(output[1])

        @staticmethod
        def backward(ctx, grad, _):
            return grad.gather(0, ctx.saved_tensors[0].argsort())

    return lambda x: Sort.apply(x)[0] @ torch.tensor([1.0, 2.0, 3.0])


def test_integer_outputs_must_be_marked_constant():
    x = torch.tensor([[5.0, 1.0, 3.0]])
    assert func.grad(sort(True))(x[0]).tolist() == [3, 1, 2]
    assert func.vmap(func.grad(sort(True)))(x).tolist() == [[3, 1, 2]]
    assert func.grad(lambda x: func.vmap(sort(True))(x).sum())(x).tolist() == [[3, 1, 2]]
    with pytest.raises(RuntimeError, match="mark_non_differentiable"):
        func.grad(sort(False))(x[0])


class TimesByte(fg.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, weight):
        return x * weight

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx, grad):
        return {"x": grad * ctx.saved_tensors[0]}


def test_frozen_storage_works_and_so_does_trainable_storage():
    weight = fg.wrap(torch.tensor(7, dtype=torch.uint8), (2, 2))
    assert func.vmap(func.grad(lambda x: TimesByte.apply(x, weight)))(torch.ones(2)).tolist() == [
        7,
        7,
    ]
    weight.requires_grad_()
    assert func.grad(lambda x: TimesByte.apply(x, weight))(torch.ones(())) == 7


@pytest.fixture
def compile_():
    torch.compiler.reset()
    return lambda f, fullgraph=True, **options: torch.compile(
        f, fullgraph=fullgraph, backend="aot_eager", **options
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_one_graph_with_reduce_keywords_and_containers(compile_, dynamic):
    loss = compile_(biased_loss, dynamic=dynamic)
    for size in (5, 7):
        args = [torch.randn(size), torch.zeros(()), torch.zeros(())]
        assert_close(loss(*args), biased_loss(*args))
        args = [arg.requires_grad_() for arg in args]
        assert_close(torch.autograd.grad(loss(*args), args), expected_gradients(args[0]))


class Product(fg.Function):
    @staticmethod
    def forward(ctx, factor, a, b):
        ctx.factor = factor
        ctx.save_for_backward(a, b)
        order = a.argsort()
        ctx.mark_non_differentiable(order)
        return factor * a * b, order

    @staticmethod
    def backward(ctx, grad, _):
        a, b = ctx.saved_tensors
        _, for_a, for_b = ctx.needs_input_grad
        grad = grad * ctx.factor
        return None, grad * b if for_a else None, grad * a if for_b else None


def test_one_graph_with_ctx(compile_):
    a, b = torch.randn(3), torch.randn((), requires_grad=True)
    y, order = compile_(lambda a, b: Product.apply(2, a, b))(a, b)
    y.sum().backward()
    assert_close((y, order, b.grad), (2 * a * b, a.argsort(), 2 * a.sum()))


def test_a_wrong_shape_is_still_an_error_when_compiled(compile_):
    class Mistaken(fg.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: torch.stack([grad, grad]))

    run = compile_(lambda x: Mistaken.apply(x).sum(), fullgraph=False)
    with pytest.raises(RuntimeError, match=r"shape \(2, 3\) for `x`"):
        run(torch.ones(3, requires_grad=True)).backward()


def test_a_graph_break_in_forward_keeps_the_rules(compile_):
    class Breaks(fg.Function):
        reduce = "mean"

        @staticmethod
        def forward(ctx, x, bias):
            ctx.save_for_backward(x)
            torch._dynamo.graph_break()
            return x * bias

        @staticmethod
        def backward(ctx, grad):
            return {"bias": grad * ctx.saved_tensors[0]}

    bias = torch.ones((), requires_grad=True)
    compile_(lambda x: Breaks.apply(x, bias).sum(), fullgraph=False)(torch.arange(5.0)).backward()
    assert bias.grad == 2


def test_an_integer_output_of_compiled_code_keeps_its_gradient(compile_):
    class Floor(fg.Function):
        forward = staticmethod(lambda ctx, x: x.long())
        backward = staticmethod(lambda ctx, grad: grad)

    x = torch.tensor([1.5, 2.7], requires_grad=True)
    y = compile_(lambda x: Floor.apply(x * 2))(x)
    y.backward(torch.ones(2))
    assert y.raw.tolist() == [3, 5] and x.grad.tolist() == [2, 2]


def test_raw_storage_in_compiled_code(compile_):
    weight = fg.wrap(torch.tensor(7, dtype=torch.uint8), (2, 2))
    x = torch.tensor([1.5, 2.5], requires_grad=True)
    y = compile_(lambda x: TimesByte.apply(x * 2, weight) + 1)(x)
    y.sum().backward()
    assert y.tolist() == [22, 36] and x.grad.tolist() == [14, 14]
