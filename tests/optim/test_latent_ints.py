import copy

import pytest
import torch
from torch import nn

import flexgrad as fg

BIG = 2**60 + 1


def trained(values, dtype=torch.int64, lr=1.0):
    p = nn.Parameter(fg.ints(torch.tensor(values, dtype=dtype)))
    return p, fg.optim.Latent([p], lambda shadows: torch.optim.SGD(shadows, lr=lr))


def step(p, optimizer, grad):
    p.grad = torch.tensor(grad)
    optimizer.step()
    return p.tolist()


def test_small_steps_add_up():
    p, optimizer = trained([5, 2**30 + 1], torch.int32, lr=0.2)
    assert optimizer.shadow(p).tolist() == [5, 2**30 + 1]
    path = [step(p, optimizer, [1.0, -1.0]) for _ in range(3)]
    assert path == [[5, 2**30 + 1], [5, 2**30 + 1], [4, 2**30 + 2]]


@pytest.mark.parametrize(
    "dtype", [torch.int8, torch.uint8, torch.int16, torch.uint32, torch.int64, torch.uint64]
)
def test_values_and_shadows_stay_within_the_dtype(dtype):
    p, optimizer = trained([1, 1], dtype)
    info = torch.iinfo(dtype)
    assert step(p, optimizer, [1e30, -1e30]) == [info.min, info.max]
    assert optimizer.shadow(p).tolist() == [float(info.min), float(info.max)]


def test_entries_beyond_floats_are_not_rounded_by_a_step():
    p, optimizer = trained([BIG, 0])
    assert step(p, optimizer, [0.0, 1.0]) == [BIG, -1]


def test_a_write_from_outside_reseeds_the_shadow():
    p, optimizer = trained([2**30, 0])
    p.raw[0] += 1
    assert step(p, optimizer, [0.0, 0.0]) == [2**30 + 1, 0]


def test_a_checkpoint_resumes_between_two_integers():
    p, optimizer = trained([5], torch.int8, lr=0.3)
    step(p, optimizer, [1.0])
    twin, resumed = trained([5], torch.int8)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert step(twin, resumed, [1.0]) == [4] and resumed.shadow(twin).item() == pytest.approx(4.4)


def test_resizing_is_exact_and_keeps_the_shadows():
    p, optimizer = trained([BIG, 7, 5], lr=0.3)
    step(p, optimizer, [0.0, 0.0, 1.0])
    fg.grow(p, torch.tensor([BIG + 2]), optimizer=optimizer)
    fg.grow(p, 1, optimizer=optimizer)
    fg.shrink(p, [1], optimizer=optimizer)
    assert type(p) is fg.Ints and p.tolist() == [BIG, 5, BIG + 2, 0]
    assert step(p, optimizer, [0.0, 1.0, 0.0, -2.0]) == [BIG, 4, BIG + 2, 1]
    smaller = nn.ParameterDict({"p": nn.Parameter(fg.ints([0]))})
    fg.load_state_dict(smaller, nn.ParameterDict({"p": p}).state_dict())
    assert smaller["p"].tolist() == p.tolist()


@pytest.mark.parametrize(
    ("make", "wanted"),
    [
        (lambda: fg.cast([1.0, 0.0], torch.float8_e4m3fn), [0.0, 1.0]),
        (lambda: fg.one_hot(0, 2), [0.0, 1.0]),
    ],
)
def test_narrow_floats_and_categories_train_too(make, wanted):
    p = nn.Parameter(make())
    optimizer = fg.optim.Latent([p], lambda shadows: torch.optim.SGD(shadows, lr=1))
    assert step(p, optimizer, [1.0, -1.0]) == wanted
