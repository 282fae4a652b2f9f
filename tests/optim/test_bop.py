import copy

import pytest
import torch
from twins import pair

import flexgrad as fg


@pytest.mark.parametrize("kind", ["signs", "bits"])
@pytest.mark.parametrize(
    "layout",
    [lambda t: t, lambda t: t.T, lambda t: t.T.clone(), lambda t: t[1:, 3:], lambda t: t[0, 0]],
)
def test_it_follows_the_rule(kind, layout):
    packed, _ = pair(5, 70, kind=kind, word=torch.uint8, requires_grad=False)
    weight = torch.nn.Parameter(layout(packed))
    optimizer = fg.optim.Bop([weight], lr=0.25, threshold=0.1)
    signs, moment = weight.signs().unpack().detach(), torch.zeros(weight.shape)
    for _ in range(8):
        weight.grad = torch.randint(-4, 5, weight.shape).float()  # exact in any order of rounding
        optimizer.step()
        moment = 0.75 * moment + 0.25 * weight.grad
        signs = torch.where(moment * signs > 0.1, -signs, signs)
        assert torch.equal(weight.signs().unpack(), signs)
    assert torch.equal(optimizer.state[weight]["moment"], moment)


@pytest.mark.parametrize("state_dtype", [torch.bfloat16, torch.int8])
def test_narrow_state_follows_steps_too_small_for_it(state_dtype):
    weight, _ = pair(4, 4096, kind="signs")
    optimizer = fg.optim.Bop([weight], lr=1.0, state_dtype=state_dtype)
    weight.grad = torch.ones(4, 4096)
    weight.grad[:, 0] = 4  # sets the scale of each int8 row
    optimizer.step()
    optimizer.param_groups[0]["lr"] = 1e-3
    weight.grad[:, 1:] = 0
    for _ in range(200):
        optimizer.step()
    state = optimizer.state[weight]
    assert state["moment"].dtype == state_dtype
    moment = state["moment"].float() * state.get("scale", 1)
    assert moment[:, 1:].mean() == pytest.approx(0.999**200, abs=3e-3)


def test_groups_carry_their_own_options():
    (a, before_a), (b, before_b) = pair(40, kind="signs"), pair(40, kind="signs")
    optimizer = fg.optim.Bop([{"params": [a]}, {"params": b, "threshold": 9.0}])
    a.grad, b.grad = before_a.detach(), before_b.detach()
    optimizer.step()
    assert torch.equal(a.unpack(), -before_a)
    assert torch.equal(b.unpack(), before_b)


def test_the_moment_of_a_half_model_loads_unrounded():
    layer = fg.nn.BinaryLinear(40, 3).half()
    optimizer = fg.optim.Bop(layer.parameters())
    layer.weight.grad = torch.randn(3, 40).half()
    optimizer.step()
    other = fg.optim.Bop(layer.parameters())
    other.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert torch.equal(other.state[layer.weight]["moment"], optimizer.state[layer.weight]["moment"])


@pytest.mark.parametrize(
    "options",
    [{"lr": -1}, {"lr": 2}, {"state_dtype": torch.half}, {"threshold": -1}, {"lr": float("nan")}],
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        fg.optim.Bop([pair(3)[0]], **options)


@pytest.mark.parametrize(
    ("key", "value"),
    [("step", None), ("scale", None), ("scale", torch.ones(3, 1)), ("moment", [0.0])],
)
def test_a_damaged_state_is_refused_at_the_load(key, value):
    weight, _ = pair(4, 70, kind="signs")
    optimizer = fg.optim.Bop([weight], state_dtype=torch.int8)
    weight.grad = torch.randn(4, 70)
    optimizer.step()
    kept, saved = optimizer.state[weight], copy.deepcopy(optimizer.state_dict())
    state = {**saved["state"][0], key: value}
    saved["state"][0] = {name: part for name, part in state.items() if part is not None}
    with pytest.raises(ValueError, match=f"no Bop {key}"):
        optimizer.load_state_dict(saved)
    assert optimizer.state[weight] is kept
