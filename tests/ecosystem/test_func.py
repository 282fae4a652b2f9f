"""`torch.func` gives what a loop of ordinary backward passes gives, or raises."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, grad_and_value, jacrev, jvp, vjp, vmap
from torch.testing import assert_close

import flexgrad as fg


def values(tensor):
    return (tensor.unpack() if isinstance(tensor, fg.FlexTensor) else tensor).detach()


def random_bits(*shape):
    return fg.pack(torch.rand(shape) > 0.5)


def dense_net():
    return nn.Sequential(
        *(fg.nn.BinaryLinear(70, 33, bias=True), nn.LayerNorm(33), fg.nn.Sign()),
        *(fg.nn.BinaryLinear(33, 40), nn.LayerNorm(40), fg.nn.Sign()),
        fg.nn.BinaryLinear(40, 3),
    ), torch.randn(5, 70)


def conv_net():
    return nn.Sequential(
        *(fg.nn.BinaryConv2d(3, 4, 3, padding=1), nn.GroupNorm(1, 4), fg.nn.Sign()),
        *(nn.MaxPool2d(2), fg.nn.BinaryConv2d(4, 5, 2), nn.GroupNorm(1, 5), fg.nn.Sign()),
        *(nn.Flatten(), fg.nn.BinaryLinear(20, 3)),
    ), torch.randn(5, 3, 6, 6)


@pytest.mark.parametrize("make", [dense_net, conv_net])
def test_per_sample_gradients_equal_a_loop(make):
    model, inputs = make()
    for layer in model:
        if isinstance(layer, nn.LayerNorm | nn.GroupNorm):
            # A sum can equal its mean, and rounding would then decide the sign that follows.
            nn.init.normal_(layer.bias, std=0.1)
    labels = torch.tensor([0, 2, 1, 1, 0])
    weights = {name: p.detach() for name, p in model.named_parameters()}

    def loss(weights, x, label):
        return F.cross_entropy(functional_call(model, weights, (x[None],)) / 8, label[None])

    grads, losses = vmap(grad_and_value(loss), in_dims=(None, 0, 0))(weights, inputs, labels)
    for i, (x, label) in enumerate(zip(inputs, labels, strict=True)):
        model.zero_grad()
        expected = F.cross_entropy(model(x[None]) / 8, label[None])
        expected.backward()
        assert_close(losses[i], expected)
        for name, p in model.named_parameters():
            assert type(grads[name]) is torch.Tensor and p.grad.any()
            assert_close(grads[name][i], p.grad)


def test_per_sample_gradients_of_a_layer_are_outer_products():
    layer, x, seeds = fg.nn.BinaryLinear(40, 3), torch.randn(6, 40), torch.randn(6, 3)

    def loss(weight, x, seed):
        return functional_call(layer, {"weight": weight}, (fg.sign(x),)) @ seed

    got = vmap(grad(loss), in_dims=(None, 0, 0))(layer.weight.detach(), x, seeds)
    assert_close(got, seeds[:, :, None] * torch.where(x >= 0, 1.0, -1.0)[:, None])


def test_a_model_that_is_closed_over():
    model, x = dense_net()
    assert_close(vmap(model)(x), model(x))
    assert_close(jacrev(model)(x[0]), torch.autograd.functional.jacobian(model, x[0]))
    out, pull = vjp(model, x)
    seed = torch.randn_like(out)
    assert_close(pull(seed), torch.autograd.grad(model(x.requires_grad_()), x, seed))
    (expected,) = torch.autograd.grad(model(x).sum(), model[0].weight)
    vmap(model)(x).sum().backward()
    assert_close(model[0].weight.grad, expected)


def test_an_ensemble_has_a_batch_of_packed_weights():
    layers, x = [fg.nn.BinaryLinear(40, 3) for _ in range(4)], torch.randn(2, 40)
    weights, _ = torch.func.stack_module_state(layers)
    assert type(weights["weight"]) is fg.Signs
    got = vmap(lambda w: functional_call(layers[0], w, (fg.sign(x),)))(weights)
    assert_close(got, torch.stack([layer(fg.sign(x)) for layer in layers]))


class Floor(fg.Function):
    @staticmethod
    def forward(ctx, x, steps):
        ctx.save_for_backward(steps)
        return x.floor().long() * steps

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0], None


TABLE = torch.randn(9, 3, generator=torch.Generator().manual_seed(1))
MASK = fg.pack(torch.tensor([1, 0, 1, 1, 0, 1]))
STEPS = fg.ints(torch.arange(6))


def attend(x, mask):
    q = x.view(1, 3, 2)
    return F.scaled_dot_product_attention(q, q, q, mask)


PROGRAMS = {
    "estimator": lambda x: fg.sign(x, lambda x, grad: grad * x.cos()) * x,
    "logic": lambda x: (fg.sign(x) ^ fg.sign(x.flip(0))).unpack(),
    "shift": lambda x: (~(fg.sign(x).bits() << 1) & MASK).signs(),
    "where": lambda x: torch.where(fg.sign(x).bits(), x**2, x),
    "constant mask": lambda x: x.masked_fill(MASK, 2.0) * (MASK.unpack() + MASK.signs()),
    "attention": lambda x: attend(x, fg.pack(x[:3] > x[:3].min())[None]),
    "index": lambda x: TABLE[fg.cast(x.sigmoid() * 8, torch.long)],
    "viewed index": lambda x: F.embedding(fg.cast(x.sigmoid() * 8, torch.long).view(2, 3), TABLE),
    "arithmetic": lambda x: (fg.cast(x * 9, torch.int8) // 2).round() * 3,
    "no wrap": lambda x: fg.cast(x.abs(), torch.uint8).float() - 8,
    "integer cast": lambda x: fg.sign(x).long() * x,
    "argmax": lambda x: TABLE[fg.argmax(x)],
    "choose": lambda x: fg.choose(x) @ TABLE[:6],
    "one hot": lambda x: fg.one_hot((x > 0).long(), 2) @ x.view(2, 3),
    "words": lambda x: fg.bits(fg.sign(x).words(), 6) * x,
    "float8": lambda x: fg.cast(x, torch.float8_e4m3fn) * x,
    "function": lambda x: Floor.apply(x * 3, STEPS),
}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=list(PROGRAMS))
def test_flex_tensors_that_are_made_inside(program):
    def loss(x):
        out = program(x).float().flatten()
        return (out * torch.linspace(-1, 2, len(out))).sum()

    batch = torch.randn(4, 6)
    rows = [row.clone().requires_grad_() for row in batch]
    expected = torch.stack([torch.autograd.grad(loss(row), row)[0] for row in rows])
    assert expected.any()
    assert_close(grad(loss)(batch[0]), expected[0])
    assert_close(vmap(grad(loss), in_dims=1)(batch.T), expected)
    assert_close(grad(lambda batch: vmap(loss)(batch).sum())(batch), expected)
    outputs = [program(row) for row in batch]
    assert type(vmap(program)(batch)) is type(outputs[0])
    assert_close(values(vmap(program)(batch)), torch.stack([values(out) for out in outputs]))


def test_a_custom_function_trains_raw_storage():
    class Scale(fg.Function):
        @staticmethod
        def forward(ctx, x, steps):
            ctx.save_for_backward(x)
            return x * steps

        @staticmethod
        def backward(ctx, grad):
            return {"steps": grad * ctx.saved_tensors[0]}

    batch = torch.randn(3, 6)
    per_sample = vmap(grad(lambda steps, x: Scale.apply(x, steps).sum()), in_dims=(None, 0))
    assert_close(per_sample(STEPS, batch), batch)


@pytest.mark.parametrize("need_weights", [False, True])
def test_bits_mask_an_attention_module(need_weights):
    attention, x = nn.MultiheadAttention(4, 2), torch.randn(3, 4)
    mask = torch.ones(3, 3).triu(1).bool()
    packed = fg.pack(mask)

    def loss(x, mask):
        return attention(x, x, x, attn_mask=mask, need_weights=need_weights)[0].sum()

    assert_close(grad(lambda x: loss(x, packed))(x), grad(loss)(x, mask))
    assert_close(grad(lambda x: loss(x, fg.pack(mask)))(x), grad(loss)(x, mask))
    with pytest.raises(RuntimeError, match="hides the type"):
        grad(loss)(x, packed)


def test_second_derivatives():
    def loss(x):
        return ((fg.sign(x) * x).sum() + TABLE[fg.cast(x.sigmoid() * 8, torch.long)].sum()) ** 2

    x = torch.randn(4)
    assert_close(jacrev(jacrev(loss))(x), torch.autograd.functional.hessian(loss, x))


def test_an_integer_weight_times_floats():
    q, x = fg.ints(torch.randint(-8, 8, (3, 5), dtype=torch.int8)), torch.randn(5)
    got = grad(lambda q: F.linear(x, q * 0.5).sum())(q)
    assert_close(got, 0.5 * x.expand(3, 5))


HIDDEN = {
    "logic": (MASK, fg.pack, lambda b: b & b.flip(0)),
    "attention": (MASK.view(2, 3)[:1], fg.pack, lambda b: attend(TABLE[:2], b.detach())),
    "integer cast": (MASK, fg.pack, lambda b: b.long()),
    "round": (STEPS, lambda i: fg.cast(i, torch.long), torch.round),
    "divide": (STEPS, lambda i: fg.cast(i, torch.long), lambda i: i.div(2, rounding_mode="floor")),
    "wrap": (fg.ints(STEPS.raw.byte()), lambda i: fg.cast(i, torch.uint8), lambda i: i.float() - 8),
}


@pytest.mark.parametrize(("tensor", "reveal", "op"), HIDDEN.values(), ids=list(HIDDEN))
def test_a_hidden_argument_is_refused_until_it_is_revealed(tensor, reveal, op):
    with pytest.raises(RuntimeError, match="hides the type"):
        grad(lambda t: op(t).float().sum())(tensor)
    with pytest.raises(RuntimeError, match="hides the type"):
        vmap(op)(torch.stack([tensor, tensor]))
    got, value = grad_and_value(lambda t: op(reveal(t)).float().sum() + (t * 1.0).sum())(tensor)
    leaf = tensor.detach().clone().requires_grad_()
    expected = op(leaf).float().sum() + (leaf * 1.0).sum()
    assert_close((got, value), (*torch.autograd.grad(expected, leaf), expected))


def test_a_hidden_index_or_mask_raises():
    with pytest.raises((IndexError, RuntimeError)):
        grad(lambda i: TABLE[i].sum())(STEPS)
    with pytest.raises(RuntimeError):
        grad(lambda b: torch.where(b, 1.0, 2.0).sum())(MASK)


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda x: fg.cast(x, torch.long, rounding="stochastic"), "random"),
        (lambda x: fg.choose(x, sample=True), "random"),
        (lambda x: fg.sign(x).bits().bitwise_and_(MASK), "in place"),
        (lambda x: x[fg.cast(x[0].abs(), torch.long) :], "need a gradient|has no gradient"),
        (lambda x: x[fg.sign(x).bits()], "gives its mask no gradient"),
    ],
)
def test_what_cannot_work_raises(program, message):
    with pytest.raises(RuntimeError, match=message):
        grad(lambda x: program(x).float().sum())(torch.randn(6))


def test_python_values_and_forward_mode_raise():
    with pytest.raises(RuntimeError, match="another Python value"):
        vmap(lambda x: x * fg.cast(x, torch.long).item())(torch.tensor([1.0, 2.0]))
    with pytest.raises(RuntimeError, match="forward-mode"):
        jvp(lambda x: fg.sign(x) * x, (torch.ones(3),), (torch.ones(3),))
