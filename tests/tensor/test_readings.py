"""One storage that is read in several ways."""

import copy

import pytest
import torch

import flexgrad as fg


class Relabel(fg.Function):
    raw = True

    @staticmethod
    def forward(ctx, x):
        return fg.bits(x)

    @staticmethod
    def backward(ctx, grad):
        return grad


READINGS = {
    "signs": lambda b: b.signs(),
    "signs of a view": lambda b: b[:32].signs(),
    "double": lambda b: b.double(),
    "to": lambda b: b.to(torch.float16),
    "type_as": lambda b: b.type_as(torch.ones(1).double()),
    "custom function": Relabel.apply,
}
WRITES = {
    "item": lambda t: t.__setitem__(0, 1),
    "view": lambda t: t[3:9].fill_(1),
    "logic": lambda t: t.__ior__(torch.ones(t.shape, dtype=torch.bool)),
}


def clear_bits():
    return fg.pack(torch.zeros(64)).requires_grad_()


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("read", READINGS)
def test_a_recorded_write_is_refused_while_another_reading_lives(read, write):
    b = clear_bits().clone()
    other = READINGS[read](b)
    for target in (b, other):
        with pytest.raises(RuntimeError, match="shares its storage"):
            WRITES[write](target)
    assert b.sum() == 0
    del other, target
    WRITES[write](b)
    assert b.sum() > 0


def test_a_write_that_brings_a_gradient_is_refused_too():
    b = fg.pack(torch.zeros(64))
    signs = b.signs()
    with pytest.raises(RuntimeError, match="shares its storage"):
        b.copy_(~clear_bits())
    assert signs.sum() == -64


def test_a_reading_follows_unrecorded_writes():
    b = clear_bits()
    signs = b.signs()
    with torch.no_grad():
        b.fill_(1)
    signs.sum().backward()
    assert signs.sum() == 64 and b.grad.tolist() == [2] * 64
    assert vars(copy.deepcopy(b)).keys() == {"raw", "packed_dim"}


def test_the_last_reading_can_be_written_with_its_gradient():
    b = clear_bits()
    signs = b.clone().signs()
    signs[:60] = 1
    signs.sum().backward()
    assert b.grad.tolist() == [0] * 60 + [2] * 4


@pytest.mark.parametrize(
    "duplicate",
    [
        lambda b: b.to(torch.float64, copy=True),
        lambda b: b.to(torch.float64, False, True),
        lambda b: torch.asarray(b, dtype=torch.float64, copy=True),
        lambda b: torch.tensor(b, dtype=torch.float64),
        lambda b: torch.ones(1).double().new_tensor(b),
    ],
)
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_a_copy_in_another_dtype_has_its_own_storage(duplicate):
    b = fg.pack(torch.zeros(64))
    duplicate(b).fill_(1)
    assert b.sum() == 0
