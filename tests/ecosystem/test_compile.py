"""Compiled programs equal eager ones, in values, types and gradients."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import flexgrad as fg


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(program, backend="aot_eager", fullgraph=True):
    return torch.compile(program, backend=backend, fullgraph=fullgraph)


def values(tensor):
    return (tensor.unpack() if isinstance(tensor, fg.FlexTensor) else tensor).detach()


def floats(*shape):
    return torch.randn(shape, requires_grad=True)


def signs(*shape):
    return fg.sign(torch.randn(shape)).requires_grad_()


def bits(*shape):
    return fg.pack(torch.rand(shape) > 0.5).requires_grad_()


def ints(*shape, dtype=torch.long):
    return fg.ints(torch.randint(1, 7, shape, dtype=dtype), requires_grad=True)


def outcome(program, make, size):
    torch.manual_seed(size)
    inputs = make(size)
    outputs = program(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    tracked = [out for out in outputs if out.requires_grad]
    if tracked:
        seeds = [torch.linspace(-1, 2, out.numel()).view(out.shape) for out in tracked]
        torch.autograd.backward(tracked, seeds)
    numbers = [values(t) for t in (*outputs, *inputs)], [t.grad for t in inputs]
    return [(type(out), out.requires_grad) for out in outputs], numbers


def check(program, make, sizes=(4,), backend="aot_eager", fullgraph=True):
    """Compare on each size, and return the number of graphs that it took."""
    counter = CompileCounterWithBackend(backend)
    fast = compiled(program, counter, fullgraph)
    for size in sizes:
        kinds, numbers = outcome(fast, make, size)
        expected_kinds, expected = outcome(program, make, size)
        assert kinds == expected_kinds
        assert_close(numbers, expected)
    return counter.frame_count


class Floor(fg.Function):
    """Returns plain integers, which become Ints."""

    @staticmethod
    def forward(ctx, x):
        return x.floor().long()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


class Xor(fg.Function):
    raw = True

    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return fg.bits(a ^ b, ctx.spec("a").shape[-1])

    @staticmethod
    def backward(ctx, grad):
        a, b = (fg.bits(words, grad.shape[-1]).unpack() for words in ctx.saved_tensors)
        return grad * (1 - 2 * b), grad * (1 - 2 * a)


class Scale(fg.Function):
    reduce = {"steps": "mean"}

    @staticmethod
    def forward(ctx, x, steps):
        ctx.save_for_backward(x, steps)
        return x * steps

    @staticmethod
    def backward(ctx, grad):
        x, steps = ctx.saved_tensors
        return {"x": grad * steps, "steps": grad * x}


class Increment(fg.Function):
    raw = True

    @staticmethod
    def forward(ctx, counter, x):
        counter.bitwise_not_()
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return None, grad * 2


def packed(x, w, a, b):
    hidden = fg.sign(F.linear(fg.sign(x), fg.sign(w)) / 9)
    return hidden, ((a << 1) & b | ~a) ^ b, a.signs() @ w.T


def packed_inputs(n):
    return floats(n, 70), floats(5, 70), bits(n, 70), bits(70)


def integers(p, q, table):
    index = fg.cast(p.sigmoid() * 8, torch.long)
    return table[index], (q * 3 + 1) // 2 % 5, fg.choose(p[:, None] * table[:, 0]) @ table


def integer_inputs(n):
    return floats(n), ints(n, 2, dtype=torch.int8), floats(9, 3)


def functions(x, a, b, steps):
    return Floor.apply(x * 3) * 2, Xor.apply(a, b), Scale.apply(a, steps)


def function_inputs(n):
    return floats(n), bits(n, 40), bits(n, 40), ints(40)


@pytest.mark.parametrize(
    ("program", "make"),
    [(packed, packed_inputs), (integers, integer_inputs), (functions, function_inputs)],
    ids=["packed", "integers", "functions"],
)
def test_one_more_graph_serves_every_other_batch_size(program, make):
    assert check(program, make, sizes=(4, 6, 13)) == 2


PROGRAMS = {
    "views": (
        lambda x, s, t: (fg.sign(x).T[1:], s[1:], x @ t, torch.cat([s, s], 1).flip(0)),
        lambda n: (floats(n, 70), signs(n, 70), signs(5, 70).detach().T.requires_grad_()),
    ),
    "masks": (
        lambda m, x: (torch.where(m, x, 0.5), x.masked_fill(m, 2.0), m & (x > 0), m.sum(-1)),
        lambda n: (bits(n, 70), floats(n, 70)),
    ),
    "constructors": (
        lambda words, ids, x: (
            fg.bits(words, 9) * x,
            fg.one_hot(ids, 4) @ x,
            fg.ints(ids) * 2,
            fg.pack(x > 0).raw,
            fg.cast(x, torch.float8_e4m3fn, rounding="floor"),
            fg.sign(x, lambda x, grad: grad * x.cos()),
        ),
        lambda n: (torch.randint(99, (n, 1)), torch.randint(4, (n,)), floats(n, 9)),
    ),
    "look-ups": (
        lambda i, t: (F.embedding(i, t), t[fg.argmax(t)], F.pad(i, (1, 1), value=3), i.sin()),
        lambda n: (ints(n), floats(9, 3)),
    ),
    "images": (
        lambda x, w: F.max_pool2d(fg.sign(F.conv2d(fg.sign(x), w, padding=1) / 4), 2),
        lambda n: (floats(n, 5, 4, 4), signs(3, 5, 3, 3)),
    ),
    "writes": (
        lambda a, b, i: ((~a).bitwise_xor_(b), (i * 2).add_(1), b.raw.bitwise_xor_(a.raw)),
        lambda n: (bits(n, 9).detach(), bits(n, 9).detach(), ints(n).detach()),
    ),
}


@pytest.mark.parametrize(("program", "make"), PROGRAMS.values(), ids=list(PROGRAMS))
def test_one_graph(program, make):
    assert check(program, make) == 1


def slices(words, ids, wrapped):
    numbers = fg.ints(ids.clone())
    numbers[1:3] = wrapped[:2]
    views = fg.bits(words)[1:], fg.ints(ids)[1:], fg.one_hot(ids, 20)[1:], wrapped[1:], numbers
    return [view.unpack() for view in views]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_graph_serves_all_slices_of_a_data_set(backend):
    words, ids = torch.arange(20, dtype=torch.int32)[:, None], torch.arange(20)
    counter = CompileCounterWithBackend(backend)
    fast = compiled(slices, counter)
    for rows in (slice(4, 8), slice(0, 4), slice(8, 12)):
        batch = words[rows], ids[rows], fg.ints(ids.flip(0)[rows])
        assert_close(fast(*batch), slices(*batch))
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    ("write", "make"),
    [(torch.Tensor.bitwise_not_, bits), (torch.Tensor.neg_, ints)],
    ids=["Bits", "Ints"],
)
def test_a_write_to_an_input_reaches_its_views(write, make):
    def program(whole, part):
        write(whole)
        return part * 1.0

    check(program, lambda n: (whole := make(n, 9).detach(), whole[1:]), fullgraph=False)


def test_bits_mask_an_attention_module():
    attention = nn.MultiheadAttention(4, 2)
    mask = torch.ones(3, 3).triu(1).bool()
    x = torch.randn(3, 4)
    got = compiled(lambda x, mask: attention(x, x, x, attn_mask=mask)[0])(x, fg.pack(mask))
    assert_close(got, attention(x, x, x, attn_mask=mask)[0])


def test_graph_breaks_around_flex_tensors():
    def program(x, w, start, counter):
        s = fg.sign(x)
        torch._dynamo.graph_break()
        s = s.flatten(1)[:, 1:]
        torch._dynamo.graph_break()
        y = Increment.apply(counter, F.linear(s, w))
        return y.narrow(0, start, 2), y.roll((start,), 0), s

    def make(n):
        return floats(9, n, 2), signs(3, 2 * n - 1), ints(), bits(2, 9).detach()

    assert check(program, make, fullgraph=False) >= 3


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = fg.nn.BinaryLinear(40, 33), fg.nn.BinaryLinear(33, 9, bias=True)
        self.sign = fg.nn.Sign()
        self.shift = nn.Parameter(fg.ints(torch.tensor([1, 4, 7])))
        self.register_buffer("mask", bits(40).detach())

    def forward(self, x):
        hidden = self.sign(self.first(x & self.mask) / 8)
        return self.second(hidden)[:, self.shift].square().mean()


def optimizers(net):
    return (
        fg.optim.Bop([net.first.weight], lr=0.3, threshold=1e-3),
        fg.optim.Latent([net.second.weight, net.shift], lambda p: torch.optim.Adam(p, lr=0.1)),
        torch.optim.SGD([net.second.bias], lr=0.01),
    )


def train(forward, steppers, x):
    loss = forward(x)
    loss.backward()
    for optimizer in steppers:
        optimizer.step()
        optimizer.zero_grad()
    return loss.detach()


def assert_same(net, twin):
    assert_close(*([values(p) for p in model.parameters()] for model in (net, twin)))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_training_equals_eager(backend):
    net = Net()
    twin, start = copy.deepcopy(net), values(net.first.weight)
    fast, ours, theirs = compiled(net, backend), optimizers(net), optimizers(twin)
    for _ in range(5):
        x = bits(8, 40).detach()
        assert_close(train(fast, ours, x), train(twin, theirs, x))
    assert_same(net, twin)
    assert not torch.equal(values(net.first.weight), start)


def test_a_whole_step_with_backward_and_optimizers():
    net = Net()
    twin = copy.deepcopy(net)
    step, ours, theirs = compiled(train, fullgraph=False), optimizers(net), optimizers(twin)
    for _ in range(3):
        x = bits(8, 40).detach()
        assert_close(step(net, ours, x), train(twin, theirs, x))
    assert_same(net, twin)


def test_an_update_in_backward():
    layer = fg.nn.BinaryLinear(40, 5)
    twin, start = copy.deepcopy(layer), values(layer.weight)
    ours = fg.optim.Bop(layer.parameters(), lr=0.5, in_backward=True)
    theirs = fg.optim.Bop(twin.parameters(), lr=0.5)
    fast = compiled(lambda x: layer(x).square().sum())
    for x in torch.randn(3, 4, 40):
        train(fast, [ours], x)
        train(lambda x: twin(x).square().sum(), [theirs], x)
    assert_same(layer, twin)
    assert not torch.equal(values(layer.weight), start)


def test_a_model_stays_compiled_through_twenty_resizes():
    model = nn.Sequential(nn.Linear(6, 30, bias=False), fg.nn.Sign(), fg.nn.BinaryLinear(30, 2))
    counter = CompileCounterWithBackend("aot_eager")
    fast, x = compiled(model, counter), torch.randn(4, 6)
    for resize in range(21):
        got, expected = fast(x), model(x)
        assert counter.frame_count == resize + 1
        assert_close(got, expected)
        grads = (
            torch.autograd.grad(y.square().sum(), [*model.parameters()]) for y in (got, expected)
        )
        assert_close(*grads)
        edit, amount = (fg.shrink, [0]) if resize % 3 == 2 else (fg.grow, 3)
        edit(model[0], amount)
        edit(model[2], amount, "in")


@pytest.mark.parametrize(
    ("program", "good", "bad", "message"),
    [
        (lambda x: fg.pack(x).sum(), 1.0, 2.0, "only 0 and 1"),
        (lambda x: fg.cast(x, torch.int8) * 1.0, -128.9, 128.0, "outside the range"),
        (lambda x: fg.cast(x, torch.long) * 1.0, 5.0, float("nan"), "NaN"),
        (lambda x: fg.one_hot(x, 3).unpack(), 2, 3, "must lie in"),
        (lambda x: 7 // fg.ints(x), 2, 0, "division by zero"),
        (lambda x: fg.ints(x).sin(), 2**24, 2**24 + 1, "would round"),
    ],
)
def test_values_are_checked_when_the_graph_runs(program, good, bad, message):
    fast = compiled(program)
    assert_close(values(fast(torch.tensor([good]))), values(program(torch.tensor([good]))))
    with pytest.raises(RuntimeError, match=message):
        fast(torch.tensor([bad]))


@pytest.mark.parametrize("needs_grad", [False, True])
def test_inductor_keeps_the_checks(needs_grad):
    fast = compiled(lambda x: fg.pack(x), "inductor")
    assert fast(torch.ones(4, requires_grad=needs_grad)).tolist() == [1] * 4
    with pytest.raises(RuntimeError, match="only 0 and 1"):
        fast(torch.full((4,), 2.0, requires_grad=needs_grad))


def test_a_changed_rule_is_not_served_from_a_cache(monkeypatch):
    x = bits(3).detach()
    for off in (0, -1):
        torch.compiler.reset()
        monkeypatch.setattr(fg.Bits, "off", off)
        assert_close(compiled(lambda x: x * 2.0, "inductor")(x), x * 2.0)


def test_the_check_is_a_sound_op():
    torch.library.opcheck(torch.ops.flexgrad.refuse.default, (torch.tensor(False), "message"))


def test_a_transform_inside_a_compiled_function():
    layer, x = fg.nn.BinaryLinear(40, 3), torch.randn(5, 40)

    def loss(weight, x):
        return F.linear(fg.sign(x), weight).square().sum()

    per_sample = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0))
    weight, mapped = layer.weight.detach(), torch.vmap(lambda row: layer(row) @ layer.weight.T.T)
    assert_close(compiled(mapped, fullgraph=False)(x), mapped(x))
    assert_close(compiled(per_sample, fullgraph=False)(weight, x), per_sample(weight, x))


def test_plain_programs_and_optimizers_compile_in_one_graph():
    layer, x = nn.Linear(3, 2), torch.randn(4, 3)
    twin = copy.deepcopy(layer)
    ours, theirs = (torch.optim.Adam(m.parameters(), lr=0.1) for m in (layer, twin))
    fast, step = compiled(layer), compiled(lambda: ours.step(), fullgraph=False)
    for _ in range(2):
        fast(x).square().sum().backward()
        step()
        ours.zero_grad()
        train(lambda x: twin(x).square().sum(), [theirs], x)
    assert_same(layer, twin)


def test_eager_use_loads_no_compiler():
    code = (
        "import sys, torch, flexgrad as fg;"
        "fg.grow(torch.ones(2), 1); fg.sign(torch.ones(2, requires_grad=True)).sum().backward();"
        "assert 'torch._dynamo' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_flattened_images_may_change_their_size():
    check(
        lambda x, w: F.linear(fg.sign(x).flatten(1), w),
        lambda n: (floats(2, 3, n, 24 // n), signs(5, 72)),
        sizes=(4, 6, 8),
    )


def test_a_strict_export_saves_and_loads(tmp_path):
    model = nn.Sequential(fg.nn.BinaryLinear(20, 40), fg.nn.Sign(), fg.nn.BinaryLinear(40, 3))
    example, x = torch.randn(2, 4, 20)
    torch.export.save(torch.export.export(model, (example,), strict=True), tmp_path / "model.pt2")
    assert_close(torch.export.load(tmp_path / "model.pt2").module()(x), model(x))
