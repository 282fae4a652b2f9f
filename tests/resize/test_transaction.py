import copy

import pytest
import torch
from torch import nn

import flexgrad as fg
from flexgrad.resize.edit import Edit
from flexgrad.resize.initial import initial_values
from flexgrad.resize.transaction import Transaction


def build():
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2))
    model.heads = 2
    return model


def trained():
    model = build()
    adam = torch.optim.Adam(model.parameters())
    model(torch.randn(5, 3)).sum().backward()
    adam.step()
    return model, adam


def staged(model):
    """Drop unit 1 of the middle layer's inputs, and insert a unit second among its outputs."""
    transaction = Transaction()
    drop = Edit.keep(4, torch.tensor([0, 2, 3]))
    insert = Edit.gather(4, torch.tensor([0, -1, 1, 2, 3]))
    for layer, edit in [(model[0], drop), (model[1], insert.filled(7.0))]:
        transaction.edit(layer.weight, edit)
        transaction.edit(layer.bias, edit)
    transaction.edit(model[1].weight, drop.on(1))
    transaction.edit(model[2].weight, insert.on(1))
    for layer in model:
        transaction.refresh(layer)
    transaction.set(model, "heads", 5, record=True)
    return transaction


def test_many_edits_reach_the_optimizer_a_twin_and_a_checkpoint():
    model, adam = trained()
    twin, weight = copy.deepcopy(model), model[1].weight.detach().clone()
    moment = adam.state[model[1].weight]["exp_avg"]
    staged(model).commit(optimizer=adam, also=[twin], root=model)
    loaded = build()
    fg.load_state_dict(loaded, model.state_dict())
    for each in (model, twin, loaded):
        assert (each[1].in_features, each[1].out_features, each.heads) == (3, 5, 5)
        assert torch.equal(each[1].weight[[0, 2, 3, 4]], weight[:, [0, 2, 3]])
        assert each[1].weight[1].tolist() == [7, 7, 7]
    assert torch.equal(adam.state[model[1].weight]["exp_avg"][[0, 2, 3, 4]], moment[:, [0, 2, 3]])
    model(torch.randn(5, 3)).sum().backward()
    adam.step()


def test_a_failed_check_undoes_everything_and_spares_live_graphs():
    model, adam = trained()
    before = copy.deepcopy((model.state_dict(), adam.state_dict()["state"], repr(model)))
    loss = model(torch.randn(5, 3)).sum()

    def check():
        assert (model[1].out_features, model.heads) == (5, 5)
        model(torch.randn(5, 3))
        raise KeyError("no good")

    with pytest.raises(KeyError, match="no good"):
        staged(model).commit(optimizer=adam, check=check)
    torch.testing.assert_close(model.state_dict(), before[0], rtol=0, atol=0)
    torch.testing.assert_close(adam.state_dict()["state"], before[1], rtol=0, atol=0)
    assert (repr(model), model.heads) == (before[2], 2)
    loss.backward()
    adam.step()


def test_initial_values_use_the_new_fan_in_and_leave_the_layer_alone():
    layer = nn.Linear(4, 50)
    before = copy.deepcopy(layer.state_dict())
    values = initial_values(layer, {"weight": (50, 100)})
    assert 0.09 < values["weight"].abs().max() <= 0.1
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)
    assert layer.in_features == 4
