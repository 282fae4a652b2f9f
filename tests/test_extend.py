"""What a storage type of a user's own gets from `flexgrad.extend`."""

import copy
import io
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import flexgrad as fg
from flexgrad.extend import FlexTensor, rule, straight_through

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples/ternary.py"), run_name="ternary")
Ternary = EXAMPLE["Ternary"]
VALUES = torch.tensor([[2.0, 0, -2, 2, 0], [0, 0.5, 0.5, -0.5, 0.5], [0, 0, 0, 0, 0]])


def ternary():
    return Ternary.pack(VALUES).requires_grad_()


def test_storage_and_values():
    t = ternary()
    assert t.raw is t.codes and t.raw.shape == (3, 2) and t.nbytes == 3 * (2 + 4)
    assert_close(t.unpack(), VALUES)


@pytest.mark.parametrize(
    "op",
    [
        lambda t: F.linear(torch.ones(2, 5), t),
        lambda t: t.T @ t,
        lambda t: t[1:, ::2] * 3,
        lambda t: torch.cat([t, t.exp()]),
        lambda t: t.double().softmax(-1),
        lambda t: t.reshape(5, 3).cumsum(0),
    ],
)
def test_any_op_has_the_values_and_gradient_of_floats(op):
    t, twin = ternary(), VALUES.clone().requires_grad_()
    upstream = torch.randn_like(op(twin))
    assert_close(op(t), op(twin))
    assert_close(*(torch.autograd.grad(op(x), x, upstream) for x in (t, twin)))


def test_writes_reach_the_storage_or_change_nothing():
    t = Ternary.pack(VALUES)
    t[2] = torch.tensor([3.0, -3, 0, 0, 3])
    assert t[2].tolist() == [3, -3, 0, 0, 3]
    with pytest.raises(RuntimeError, match="cannot hold"):
        t[0, 1] = 0.3
    assert_close(t[:2].unpack(), VALUES[:2])


def test_save_load_and_deepcopy():
    file = io.BytesIO()
    torch.save({"weight": nn.Parameter(ternary())}, file)
    file.seek(0)
    for twin in (torch.load(file)["weight"], copy.deepcopy(ternary())):
        assert type(twin).__name__ == "Ternary" and twin.requires_grad
        assert_close(twin.unpack(), VALUES)


def test_resizing_keeps_survivors_and_their_shadows():
    layer = EXAMPLE["ternary_linear"](7, 3)
    weight = layer.weight
    optimizer = fg.optim.Latent([weight], torch.optim.Adam)
    layer(torch.randn(2, 7)).sum().backward()
    optimizer.step()
    values, shadow = weight.detach().unpack(), optimizer.shadow(weight).detach().clone()
    fg.grow(layer, 2, optimizer=optimizer)
    fg.shrink(layer, [0], optimizer=optimizer)
    assert layer.weight is weight and type(weight) is Ternary and weight.codes.shape == (4, 2)
    assert_close(weight.unpack()[:2], values[1:])
    assert_close(optimizer.shadow(weight)[:2], shadow[1:])
    assert weight[2:].abs().sum(1).all()


def test_a_custom_function_takes_its_first_tensor_but_not_a_view_of_it():
    class Codes(fg.Function):
        raw = ("weight",)
        forward = staticmethod(lambda ctx, weight: weight.tolist())

    t = ternary()
    assert Codes.apply(t) == t.codes.tolist()
    with pytest.raises(RuntimeError, match="`weight` as raw storage, but got a view"):
        Codes.apply(t.T)


@pytest.fixture
def Fixed():
    """A new type for each test, since rules cannot be taken back."""

    class Fixed(FlexTensor):
        settings = ("step",)

        def unpack(self):
            return self.raw * self.step

        @classmethod
        def pack(cls, values, step):
            return cls((values / step).round().to(torch.int8), shape=values.shape, step=step)

        @classmethod
        def check(cls, raw, *, shape, step):
            if raw.shape != shape:
                raise ValueError("the shapes differ")

    return Fixed


def test_settings_follow_copies_and_like(Fixed):
    t = Fixed.pack(torch.tensor([0.5, -1.0]), step=0.25)
    assert t.clone().step == t.half().step == 0.25
    assert t.like(torch.tensor([0.3, 0.7, 1.0])).raw.tolist() == [1, 3, 4]


def test_bad_construction(Fixed):
    raw = torch.zeros(2, dtype=torch.int8)
    with pytest.raises(ValueError, match="the shapes differ"):
        Fixed(raw, shape=(3,), step=1)
    with pytest.raises(TypeError, match="step"):
        Fixed(raw, shape=(2,))


def test_a_rule_keeps_an_op_packed_and_may_decline(Fixed):
    @rule(torch.mul, torch.Tensor.mul, on=Fixed)
    def scale(t, factor):
        if not isinstance(factor, float):
            return NotImplemented
        return straight_through(Fixed(t.raw, shape=t.shape, step=t.step * factor), t, factor)

    t = Fixed.pack(torch.tensor([0.5, -1.0]), step=0.25).requires_grad_()
    with fg.fallback("error"):
        y = t * 3.0
        with pytest.raises(RuntimeError, match="`mul` has no rule for Fixed"):
            t * torch.ones(2)
    y.sum().backward()
    assert type(y) is Fixed and y.tolist() == [1.5, -3] and t.grad.tolist() == [3, 3]


def test_an_aten_rule_gets_torchs_own_gradient(Fixed):
    @rule(torch.ops.aten.neg.default, on=Fixed)
    def negate(t):
        return Fixed(-t.raw, shape=t.shape, dtype=t.dtype, step=t.step)

    t = Fixed.pack(torch.tensor([0.5, -1.0]), step=0.25).requires_grad_()
    y = -t
    y.sum().backward()
    assert type(y) is Fixed and y.raw.tolist() == [-2, 4] and t.grad.tolist() == [-1, -1]


def test_view_hooks_serve_slices_without_unpacking(Fixed):
    class Strided(Fixed):
        def view_settings(self, window):
            return {"step": self.step}

        def read(self, window):
            shape, strides, offset = window
            raw = self.raw.as_strided(shape, strides, self.raw.storage_offset() + offset)
            return Strided(raw, shape=shape, dtype=self.dtype, step=self.step)

        def write(self, window, values):
            self.read(window).raw.copy_(self.like(values).raw)

    t = Strided.pack(torch.arange(6.0).view(2, 3), step=0.5)
    column = t[:, 1]
    assert type(column) is Strided and column.raw.tolist() == [2, 8]
    column.copy_(torch.tensor([-1.0, -2.0]))
    assert t.tolist() == [[0, -1, 2], [3, -2, 5]]


def test_a_type_without_pack_computes_but_says_why_it_cannot_train():
    class Halves(FlexTensor):
        def unpack(self):
            return self.raw / 2

    t = Halves(torch.tensor([1, 3]), shape=(2,), requires_grad=True)
    t.square().sum().backward()
    assert t.grad.tolist() == [1, 3]
    with pytest.raises(RuntimeError, match=r"Halves defines no `pack\(values\)`"):
        fg.optim.Latent([t], torch.optim.Adam)
