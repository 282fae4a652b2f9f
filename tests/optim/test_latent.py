import pytest
import torch
from twins import pair

import flexgrad as fg


def sgd(shadows):
    return torch.optim.SGD(shadows, lr=0.1)


@pytest.mark.parametrize("kind", ["signs", "bits"])
def test_it_is_the_classic_latent_weight_recipe(kind):
    weight, _ = pair(5, 70, kind=kind)
    optimizer = fg.optim.Latent([weight], lambda s: torch.optim.Adam(s, 0.1), clip=0.3)
    latent = (0.01 * weight.signs().unpack()).detach().requires_grad_()
    adam = torch.optim.Adam([latent], 0.1)
    for _ in range(10):
        weight.grad = latent.grad = torch.randn(5, 70)
        optimizer.step(), adam.step()
        latent.detach().clamp_(-0.3, 0.3)
        assert torch.equal(optimizer.shadow(weight), latent)
        assert torch.equal(weight.bits().bool(), latent >= 0)


def test_entries_written_from_outside_reseed_their_shadow():
    weight = fg.sign([1, 1, 1]).requires_grad_()
    optimizer = fg.optim.Latent([weight], sgd)
    weight.grad = -torch.ones(3)
    optimizer.step()
    weight.raw ^= 0b010
    weight.grad.zero_()
    optimizer.step()
    assert weight.tolist() == [1, -1, 1]
    assert optimizer.shadow(weight).tolist() == pytest.approx([0.11, -0.01, 0.11])


def test_a_write_to_the_shadow_counts():
    weight = fg.sign([1, 1]).requires_grad_()
    optimizer = fg.optim.Latent([weight], sgd)
    optimizer.shadow(weight).detach().copy_(torch.tensor([-0.5, 0.5]))
    weight.grad = torch.zeros(2)
    optimizer.step()
    assert weight.tolist() == [-1, 1]


def test_groups_reach_the_inner_optimizer():
    a, b, c = (fg.sign([1]).requires_grad_() for _ in range(3))
    optimizer = fg.optim.Latent([{"params": [a]}, {"params": [b], "lr": 0.2, "clip": 0.15}], sgd)
    optimizer.add_param_group({"params": [c], "lr": 0.5})
    for weight in (a, b, c):
        weight.grad = -torch.ones(1)
    optimizer.step()
    assert [optimizer.shadow(w).item() for w in (a, b, c)] == pytest.approx([0.11, 0.15, 0.51])


def test_a_scheduler_may_drive_the_inner_momentum():
    weight, _ = pair(4)
    optimizer = fg.optim.Latent([weight], torch.optim.Adam)
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 1.0, total_steps=10)
    optimizer.step()
    assert optimizer.optimizer.param_groups[0]["betas"][0] == 0.95


def test_lbfgs_evaluates_the_rounded_weights():
    weight = fg.sign([1, 1, -1]).requires_grad_()
    target = torch.tensor([-1.0, 1.0, 1.0])
    optimizer = fg.optim.Latent([weight], torch.optim.LBFGS)
    losses = []

    def closure():
        optimizer.zero_grad()
        losses.append(((weight - target) ** 2).sum())
        losses[-1].backward()
        return losses[-1]

    optimizer.step(closure)
    assert (losses[0], losses[-1]) == (8, 0)


def test_bad_arguments():
    weight, other = pair(4)
    with pytest.raises(TypeError, match="`make_optimizer`"):
        fg.optim.Latent([weight], sgd([other]))
    with pytest.raises(TypeError, match="must return an optimizer"):
        fg.optim.Latent([weight], list)
    with pytest.raises(ValueError, match="exactly those shadows"):
        fg.optim.Latent([weight], lambda shadows: sgd([other]))
    with pytest.raises(ValueError, match="`clip`"):
        fg.optim.Latent([weight], sgd, clip=0)
    with pytest.raises(RuntimeError, match="opaque"):
        fg.optim.Latent([fg.wrap(torch.zeros(1), 4)], sgd)
    with pytest.raises(ValueError, match="not one of"):
        fg.optim.Latent([weight], sgd).shadow(other)
