"""Flex tensors among PyTorch's own machinery."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from twins import assert_near, assert_twins, floats, pair

import flexgrad as fg


def test_parameters_and_buffers():
    module = nn.Module()
    module.weight = nn.Parameter(fg.sign(torch.randn(3, 40)))
    module.register_buffer("mask", fg.pack(torch.rand(40) < 0.5))
    assert isinstance(module.weight, nn.Parameter)
    assert isinstance(module.weight, fg.Signs)
    assert {name: type(t) for name, t in module.state_dict().items()} == {
        "weight": fg.Signs,
        "mask": fg.Bits,
    }


def test_hooks_retain_grad_and_accumulation():
    b, _ = pair(40)
    seen = []
    b.register_hook(lambda grad: 2 * grad)
    b.register_post_accumulate_grad_hook(lambda leaf: seen.append(leaf.grad[0].item()))
    for _ in range(2):
        inverted = ~b
        inverted.retain_grad()
        inverted.sum().backward()
    assert seen == [-2, -4]
    assert torch.equal(inverted.grad, torch.ones(40))


def test_backward_from_and_to_packed_tensors():
    (a, _), (b, twin) = pair(9), pair(9)
    both = a & b
    (~both).backward(torch.ones(9), inputs=[a, both])
    assert b.grad is None
    assert torch.equal(a.grad, -twin)
    assert torch.equal(both.grad, -torch.ones(9))
    b[0].backward()
    assert b.grad.tolist() == [1] + [0] * 8
    (rows,) = torch.autograd.grad(a & b, a, torch.eye(9), is_grads_batched=True)
    assert torch.equal(rows, torch.diag(twin))
    with pytest.raises(RuntimeError, match="require"):
        fg.pack([1]).backward()


def test_grad_is_always_plain():
    b, _ = pair(9)
    (~b).backward(fg.pack([1] * 9))
    assert type(b.grad) is torch.Tensor
    b.grad = fg.pack([1] * 9)
    assert type(b.grad) is torch.Tensor
    for make in (torch.zeros_like, torch.randn_like, lambda t: t.new_ones(9)):
        with fg.fallback("error"):
            assert type(make(b)) is torch.Tensor


def test_double_backward():
    def penalty(x, w, m, sign, xor):
        out = F.linear(sign(x), w) * xor(m, m.roll(1, 0))
        grads = torch.autograd.grad((out**3).sum(), (x, w, m), create_graph=True)
        return sum((grad**2).sum() for grad in grads)

    def float_sign(x):
        return torch.where(x >= 0, 1.0, -1.0) + (x - x.detach()) * (x.abs() <= 1)

    x, w, m = floats(4, 37), pair(5, 37, kind="signs"), pair(4, 5)
    ours = penalty(x[0], w[0], m[0], fg.sign, lambda a, b: a ^ b)
    theirs = penalty(x[1], w[1], m[1], float_sign, lambda a, b: a + b - 2 * a * b)
    assert_twins(ours, theirs, x, w, m)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("how", ["loss", "packed", "inputs"])
def test_activation_checkpointing(reentrant, how):
    if reentrant and how == "inputs":
        pytest.skip("torch refuses `inputs` with reentrant checkpoints")

    def block(b, w):
        return fg.sign(F.linear((b ^ (b << 1)).signs(), w) / 8)

    (b, _), (w, _) = pair(4, 40), pair(6, 40, kind="signs")
    expected = torch.autograd.grad(block(b, w).sum(), (b, w))
    out = checkpoint(block, b, w, use_reentrant=reentrant)
    if how == "packed":
        out.backward(torch.ones(4, 6))
    else:
        out.sum().backward(inputs=[b, w] if how == "inputs" else None)
    torch.testing.assert_close((b.grad, w.grad), expected)


def test_saved_tensors_may_be_offloaded_as_floats():
    (a, ta), (w, tw) = pair(4, 40), pair(6, 40)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach() + 0, lambda t: t):
        out = F.linear(a & w[:4], w)
    assert_twins(out, F.linear(ta * tw[:4], tw), (a, ta), (w, tw))


@pytest.mark.parametrize("product", [F.linear, lambda x, w: x @ w.T])
def test_autocast_rounds_once_and_leaves_the_storage(product):
    (x, tx), (w, tw) = pair(4, 3000, kind="signs"), pair(5, 3000, kind="signs")
    with torch.autocast("cpu", torch.bfloat16), fg.fallback("error"):
        out = product(x, w)
        out.sum().backward()
    assert torch.equal(out, (tx @ tw.T).bfloat16())
    assert (w.grad.dtype, w.raw.dtype) == (torch.float32, torch.int32)
    assert torch.equal(w.grad, tx.sum(0).expand(5, -1))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("made_inside", [False, True])
def test_without_gradients(mode, made_inside):
    with mode() if made_inside else torch.enable_grad():
        w, twin = pair(6, 40, kind="signs", requires_grad=not made_inside)
    ops = [
        *(lambda t: t.detach(), lambda t: t.t().reshape(-1)[3:], lambda t: t.half().float()),
        *(lambda t: t @ t.T, lambda t: F.linear(t[None], t), lambda t: t.contiguous().mean(0)),
        *(lambda t: torch.cat(t.chunk(2, 1)), lambda t: t.data, lambda t: t.to(torch.float64)),
    ]
    with mode(), fg.fallback("error"):
        results = [op(w) for op in ops]
        for op, result in zip(ops, results, strict=True):
            assert result.tolist() == op(twin).tolist()
        assert not (~w).requires_grad
        w[0] = 1
    assert w[0].sum() == 40


def test_float_casts_change_the_gradient_and_keep_the_storage():
    w, _ = pair(3, 40)
    half = w.half()
    assert (type(half), half.dtype) == (fg.Bits, torch.float16)
    assert half.raw is w.raw
    half.sum().backward()
    assert w.grad.dtype == torch.float32
    for duplicate in (w.to(torch.float64, copy=True), w.to(copy=True), w.clone()):
        assert duplicate.raw.data_ptr() != w.raw.data_ptr()


def test_plain_values():
    b = fg.pack([1, 0, 1])
    with fg.fallback("error"):
        assert b.bool().tolist() == [True, False, True]
        assert type(b.long()) is torch.Tensor
        assert b.signs().to(torch.int8).tolist() == b.signs().numpy().tolist() == [1, -1, 1]
        assert (b[0].item(), bool(b[1]), int(b[2]), f"{b[0]:.1f}") == (1, False, 1, "1.0")


@pytest.mark.parametrize("convert", ["cpu", "half", "double", "share_memory"])
def test_module_conversions_keep_the_parameter_and_its_hooks(convert):
    layer = fg.nn.BinaryLinear(40, 3)
    weight, calls = layer.weight, []
    weight.note = "kept"
    weight.register_hook(lambda grad: calls.append("hook"))
    weight.register_post_accumulate_grad_hook(lambda leaf: calls.append("accumulated"))
    layer(torch.randn(2, 40)).sum().backward()
    alive = layer(torch.randn(2, 40, requires_grad=True))
    getattr(layer, convert)()
    layer(torch.randn(2, 40).to(weight.dtype)).sum().backward()
    assert alive.grad_fn is not None
    assert layer.weight is weight
    assert (type(weight), weight.note, weight.grad.dtype) == (fg.Signs, "kept", weight.dtype)
    assert calls == ["hook", "accumulated"] * 2
    assert hasattr(weight, "__tensor_flatten__")


def test_meta_device():
    layer = fg.nn.BinaryLinear(40, 3).to("meta")
    assert layer.weight.raw.is_meta
    assert layer(fg.sign(torch.empty(2, 40, device="meta"))).shape == (2, 3)
    assert "meta" in repr(layer.weight)
    layer.to_empty(device="cpu").reset_parameters()
    assert type(layer.weight) is fg.Signs
    assert 20 < layer.weight.bits().sum() < 100


def test_assigning_data_replaces_the_storage_and_keeps_the_object():
    w = nn.Parameter(fg.sign(torch.randn(2, 40)))
    old_view, old_values = w.detach()[1], w[1].tolist()
    loss, calls = w.sum(), []
    w.register_hook(calls.append)
    other = fg.sign(torch.randn(3, 7))
    w.data = other
    assert torch.equal(w, other)
    assert old_view.tolist() == old_values
    w.sum().backward()
    assert loss.grad_fn is not None
    assert w.grad.shape == calls[0].shape == (3, 7)
    w.data = -torch.ones(3, 7)
    assert w.sum() == -21
    with pytest.raises(RuntimeError, match="cannot hold"):
        w.data = torch.zeros(3, 7)
    assert w.sum() == -21


def test_deepcopy_is_independent_and_keeps_ties():
    layer = fg.nn.BinaryLinear(40, 3)
    layer.tied = layer.weight
    layer.weight.note = ["kept"]
    twin = copy.deepcopy(layer)
    assert twin.weight is twin.tied
    assert isinstance(twin.weight, nn.Parameter)
    assert (twin.weight.requires_grad, twin.weight.note) == (True, ["kept"])
    twin.weight.raw.bitwise_not_()
    assert torch.equal(twin.weight.unpack(), -layer.weight.unpack())


def test_repr_shows_values_both_shapes_and_real_bytes():
    assert repr(fg.bits(torch.tensor([5], dtype=torch.uint8), 3, requires_grad=True)) == (
        "Bits([1, 0, 1], shape=(3,), raw=uint8[1], nbytes=1, requires_grad=True)"
    )
    assert "..." in repr(fg.sign(torch.randn(200, 200)))
    assert "shape=(4, 5), raw=float32[3], nbytes=12" in repr(fg.wrap(torch.zeros(3), (4, 5)))


def test_ops_without_a_rule_unpack_and_can_be_reported():
    s, twin = pair(3, 9, kind="signs")
    assert_twins(torch.exp(s) * s, twin.exp() * twin, (s, twin))
    with fg.fallback("error"):
        assert_near(s.unpack().exp(), twin.exp())
        with pytest.raises(RuntimeError, match="`layer_norm` has no rule for Signs"):
            F.layer_norm(s, (9,))
        with pytest.raises(RuntimeError, match="`cat`"):
            torch.cat([s, twin])
        with fg.fallback("allow"):
            assert_near(s.exp(), twin.exp())
    with fg.fallback("warn"), warnings.catch_warnings(record=True) as caught:
        F.softmax(s, -1)
    assert [("`softmax`" in str(w.message), w.filename) for w in caught] == [(True, __file__)]
    with pytest.raises(ValueError, match="`mode`"), fg.fallback("loud"):
        pass


def test_no_attribute_of_tensor_is_shadowed_by_accident():
    types = [fg.FlexTensor, *fg.FlexTensor.__subclasses__()]
    ours = {n for cls in types if cls.__module__.startswith("flexgrad") for n in vars(cls)}
    shadowed = {name for name in ours if hasattr(torch.Tensor, name) and not name.endswith("__")}
    assert shadowed <= {"backward", "data", "nbytes", "is_floating_point"}
