import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import flexgrad as fg


def twins(**options):
    """A network with an ordinary Bop, and a copy that updates in backward."""
    model = nn.Sequential(fg.nn.BinaryLinear(70, 70), nn.LayerNorm(70), fg.nn.Sign())
    model.append(fg.nn.BinaryLinear(70, 70))
    lean = copy.deepcopy(model)
    return (
        (model, fg.optim.Bop(fg.partition(model)[0], lr=0.1, **options)),
        (lean, fg.optim.Bop(fg.partition(lean)[0], lr=0.1, in_backward=True, **options)),
    )


def autocast(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        return model(x)


FORWARDS = {
    "plain": lambda model, x: model(x),
    "one row": lambda model, x: model(x[0]),
    "sequences": lambda model, x: model(x.view(2, 4, 70)),
    "shared": lambda model, x: model(model(x) / 8),
    "shared with another op": lambda model, x: model(x) + x @ model[3].weight,
    "checkpointed": lambda model, x: checkpoint(model, x, use_reentrant=False),
    "autocast": autocast,
}


def train(model, optimizer, forward=FORWARDS["plain"], steps=4):
    for seed in range(steps):
        torch.manual_seed(seed)
        optimizer.zero_grad()
        (forward(model, torch.randn(8, 70)) * torch.randn(70)).sum().backward()
        optimizer.step()


def assert_same(ordinary, lean):
    for index in (0, 3):
        a, b = ordinary[0][index].weight, lean[0][index].weight
        assert torch.equal(a.raw, b.raw)
        assert b.grad is None
        torch.testing.assert_close(lean[1].state[b], ordinary[1].state[a], rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("forward", FORWARDS.values(), ids=FORWARDS)
def test_it_equals_the_ordinary_step(forward):
    runs = twins()
    for run in runs:
        train(*run, forward)
    assert_same(*runs)


@pytest.mark.parametrize("state_dtype", [torch.bfloat16, torch.int8])
def test_it_equals_the_ordinary_step_with_narrow_state(state_dtype):
    runs = twins(state_dtype=state_dtype)
    for run in runs:
        train(*run, lambda model, x: model(fg.sign(x)))
    assert_same(*runs)


def test_no_tensor_of_the_weights_size_is_made():
    layer = fg.nn.BinaryLinear(2048, 2048)
    optimizer = fg.optim.Bop(layer.parameters(), state_dtype=torch.int8, in_backward=True)
    layer(fg.sign(torch.randn(8, 2048))).square().sum().backward()
    optimizer.step()  # the state exists from here on
    before = layer.weight.raw.clone()
    with torch.profiler.profile(profile_memory=True) as profile:
        layer(fg.sign(torch.randn(8, 2048))).square().sum().backward()
    assert not torch.equal(layer.weight.raw, before)
    assert max(event.cpu_memory_usage for event in profile.events()) < 0.2 * 2048**2
    state = optimizer.state[layer.weight]
    assert layer.weight.nbytes + state["moment"].nbytes + state["scale"].nbytes < 1.2 * 2048**2


def test_gradient_hooks_still_see_and_change_the_gradient():
    runs = twins()
    for model, optimizer in runs:
        model[3].weight.register_hook(torch.neg)
        train(model, optimizer)
    assert_same(*runs)


def test_asking_for_gradients_updates_nothing():
    (model, _), (lean, optimizer) = twins()
    x = torch.randn(8, 70, requires_grad=True)
    expected = torch.autograd.grad(model(x).sum(), model[3].weight)
    torch.testing.assert_close(torch.autograd.grad(lean(x).sum(), lean[3].weight), expected)
    lean(x).sum().backward(inputs=[x])
    assert torch.equal(lean[3].weight, model[3].weight)
    assert not optimizer.state


def test_accumulation_is_refused_before_it_changes_anything():
    _, (lean, optimizer) = twins()
    lean(torch.randn(8, 70)).sum().backward()
    before = copy.deepcopy(lean)
    with pytest.raises(RuntimeError, match="accumulate"):
        lean(torch.randn(8, 70)).sum().backward()
    assert all(map(torch.equal, lean.parameters(), before.parameters()))
    assert [state["step"] for state in optimizer.state.values()] == [1, 1]


def test_a_failed_pass_leaves_no_factors_behind():
    def fail(grad):
        raise KeyError

    runs = twins()
    for model, optimizer in runs:
        inner = F.linear(torch.randn(8, 70), model[3].weight)
        inner.register_hook(fail)
        with pytest.raises(KeyError):
            model[3](inner).sum().backward()
        train(model, optimizer)
    assert_same(*runs)


def test_grad_scaler_is_refused():
    _, (lean, optimizer) = twins()
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(lean(torch.randn(8, 70)).sum()).backward()
    with pytest.raises(RuntimeError, match="GradScaler"):
        scaler.step(optimizer)


def test_copies_conversions_and_resizes_go_on_training():
    runs = [copy.deepcopy(run) for run in twins(state_dtype=torch.int8)]
    forward = lambda model, x: model(fg.sign(x))[:, :70]  # noqa: E731
    for model, optimizer in runs:
        train(model.cpu(), optimizer, forward)
        optimizer.load_state_dict(optimizer.state_dict())
        fg.grow(model[3], 3, optimizer=optimizer)
        train(model, optimizer, forward)
    assert_same(*runs)


def test_an_optimizer_that_missed_an_edit_is_refused():
    _, (lean, optimizer) = twins()
    train(lean, optimizer)
    fg.reindex(lean[3], torch.arange(70).flip(0))
    with pytest.raises(RuntimeError, match="optimizer="):
        lean(torch.randn(8, 70)).sum().backward()


def test_a_dropped_optimizer_stops_updating():
    (model, _), (lean, optimizer) = twins()
    del optimizer
    gc.collect()
    lean(torch.randn(8, 70)).sum().backward()
    assert torch.equal(lean[3].weight, model[3].weight)
    assert lean[3].weight.grad is not None


@pytest.mark.parametrize("first, second", [(0, 3), (3, 0)])
def test_a_weight_as_the_input_of_another(first, second):
    def forward(model, x):
        return x @ F.linear(model[first].weight, model[second].weight)

    ordinary, lean = twins()
    train(*ordinary, forward)
    train(*lean, forward)
    assert_same(ordinary, lean)


def test_an_input_that_a_hook_of_its_own_updates():
    def negate(x):
        x.detach().neg_()

    def forward(model, x):
        x.requires_grad_().register_post_accumulate_grad_hook(negate)
        return model(x)

    ordinary, lean = twins()
    train(*ordinary, forward)
    train(*lean, forward)
    assert_same(ordinary, lean)


@pytest.mark.parametrize("first_reentrant", [False, True])
@pytest.mark.parametrize("second_reentrant", [None, False, True])
def test_recomputed_blocks_see_the_old_weight(first_reentrant, second_reentrant):
    def input_gradient(model):
        def peek(x):
            return torch.tanh(F.linear(x, model[0].weight.detach()) / 8)

        torch.manual_seed(0)
        x = torch.randn(8, 70, requires_grad=True)
        hidden = checkpoint(peek, x, use_reentrant=first_reentrant)
        if second_reentrant is None:
            out = model(hidden)
        else:
            out = checkpoint(model, hidden, use_reentrant=second_reentrant)
        (out * torch.randn(70)).sum().backward()
        return x.grad

    runs = twins()
    before = runs[1][0][0].weight.raw.clone()
    torch.testing.assert_close(*(input_gradient(model) for model, _ in runs))
    assert not torch.equal(runs[1][0][0].weight.raw, before)
    runs[0][1].step()
    assert_same(*runs)


class Recomputed(torch.autograd.Function):
    """`block(x) * scale`, with a backward pass inside its backward, as in a reversible network."""

    @staticmethod
    def forward(ctx, x, scale, block):
        ctx.block, ctx.x = block, x.detach().requires_grad_()
        return block(x) * scale

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            out = ctx.block(ctx.x)
        out.backward(grad)
        return ctx.x.grad, (grad * out).sum(), None


@pytest.mark.parametrize("ends_at_the_block", [False, True])
def test_an_outer_pass_that_skips_the_blocks_input(ends_at_the_block):
    x, scale = torch.randn(8, 70, requires_grad=True), torch.ones((), requires_grad=True)
    runs = twins()
    for model, optimizer in runs:
        loss = Recomputed.apply(x, scale, model).square().sum()
        if ends_at_the_block:
            torch.autograd.grad(loss, scale)
        else:
            loss.backward(inputs=[scale])
        if ends_at_the_block or optimizer is runs[0][1]:
            optimizer.step()
    assert_same(*runs)


def test_a_failed_pass_does_not_write_to_weights_that_are_loaded_later():
    _, (model, optimizer) = twins()
    saved = copy.deepcopy(model.state_dict())
    x = torch.randn(8, 70, requires_grad=True)
    out = checkpoint(model, x, use_reentrant=True)
    out.grad_fn.register_hook(lambda *grads: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        out.sum().backward()
    model.load_state_dict(saved)
    optimizer.zero_grad()
    x.sum().backward()
    optimizer.step()
    torch.testing.assert_close(model.state_dict(), saved)


@pytest.mark.parametrize("change", ["load", "reorder", "shrink"])
def test_a_step_after_a_failed_pass_keeps_what_was_written_since(change):
    _, (model, optimizer) = twins()
    saved = copy.deepcopy(model[3].state_dict())
    model[1].weight.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(torch.randn(8, 70)).square().sum().backward()
    if change == "load":
        model[3].load_state_dict(saved)
    else:
        fg.reindex(model[3], [*range(69, 0 if change == "shrink" else -1, -1)], optimizer=optimizer)
    written = model[3].weight.tolist()
    optimizer.step()
    assert model[3].weight.tolist() == written
