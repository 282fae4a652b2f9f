"""What both optimizers share, and who may train what."""

import copy
import io

import pytest
import torch
from torch import nn

import flexgrad as fg

OPTIMIZERS = {
    "Bop": lambda params: fg.optim.Bop(params, lr=0.1),
    "Bop int8": lambda params: fg.optim.Bop(params, lr=0.1, state_dtype=torch.int8),
    "Latent": lambda params: fg.optim.Latent(params, lambda s: torch.optim.Adam(s, 0.1)),
}
each_optimizer = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)


def loss_of(layer, seed):
    x = torch.randn(8, layer.in_features, generator=torch.Generator().manual_seed(seed))
    return layer(x).square().mean()


def train(layer, optimizer, seeds):
    for seed in seeds:
        optimizer.zero_grad()
        loss_of(layer, seed).backward()
        optimizer.step()


def test_partition():
    model = nn.Sequential(fg.nn.BinaryLinear(4, 4, bias=True), nn.BatchNorm1d(4))
    flex, plain = fg.partition(model)
    assert list(map(id, flex)) == [id(model[0].weight)]
    assert list(map(id, plain)) == list(map(id, [model[0].bias, *model[1].parameters()]))


@each_optimizer
def test_a_resumed_run_equals_one_that_never_stopped(make):
    layer, resumed = fg.nn.BinaryLinear(40, 6), fg.nn.BinaryLinear(40, 6)
    optimizer, resumed_optimizer = make(layer.parameters()), make(resumed.parameters())
    train(layer, optimizer, range(3))
    file = io.BytesIO()
    torch.save([layer.state_dict(), optimizer.state_dict()], file)
    file.seek(0)
    weights, state = torch.load(file)
    resumed_optimizer.load_state_dict(state)
    resumed.load_state_dict(weights)
    runs = [(layer, optimizer), (resumed, resumed_optimizer), copy.deepcopy((layer, optimizer))]
    for run in runs:
        train(*run, range(3, 8))
        assert torch.equal(run[0].weight, layer.weight)
    assert not torch.equal(layer.weight, weights["weight"])


@each_optimizer
def test_state_of_other_sizes_is_refused(make):
    layer = fg.nn.BinaryLinear(40, 6)
    optimizer = make(layer.parameters())
    train(layer, optimizer, [0])
    with pytest.raises(ValueError, match="sizes"):
        make(fg.nn.BinaryLinear(40, 5).parameters()).load_state_dict(optimizer.state_dict())


@each_optimizer
def test_closures_and_schedulers(make):
    layer = fg.nn.BinaryLinear(40, 6)
    twin, start = copy.deepcopy(layer), layer.weight.clone()
    optimizer = make(layer.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: epoch)

    def closure():
        optimizer.zero_grad()
        loss = loss_of(layer, 0)
        loss.backward()
        return loss

    assert optimizer.step(closure) == loss_of(twin, 0)
    assert torch.equal(layer.weight, start)
    scheduler.step()
    optimizer.step(closure)
    assert loss_of(layer, 0) != loss_of(twin, 0)


@each_optimizer
def test_grad_scaler_unscales_and_skips_overflows(make):
    layer = fg.nn.BinaryLinear(40, 6)
    twin = copy.deepcopy(layer)
    optimizer, scaler = make(layer.parameters()), torch.amp.GradScaler("cpu")
    for seed, factor in enumerate([1, float("inf"), 1]):
        optimizer.zero_grad()
        scaler.scale(loss_of(layer, seed) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    train(twin, make(twin.parameters()), [0, 2])
    assert scaler.get_scale() == 2**15
    assert torch.equal(layer.weight, twin.weight)


@each_optimizer
def test_no_parameters_or_float_ones_are_refused(make):
    with pytest.raises(ValueError, match=r"no parameters.*Signs.*Adam"):
        make([])
    with pytest.raises(TypeError, match=r"plain float.*Adam"):
        make(nn.Linear(2, 2).parameters())
    optimizer = make(fg.nn.BinaryLinear(2, 2).parameters())
    with pytest.raises(TypeError, match="plain float"):
        optimizer.add_param_group({"params": torch.zeros(2)})
    assert len(optimizer.param_groups) == 1


class ThirdPartyAdam(torch.optim.Adam):
    pass


@pytest.mark.parametrize("stock", [torch.optim.Adam, torch.optim.SGD, ThirdPartyAdam])
@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_stock_optimizers_refuse_signs(stock, options):
    layer = fg.nn.BinaryLinear(40, 6, bias=True)
    before = copy.deepcopy(layer.state_dict())
    loss_of(layer, 0).backward()
    with pytest.raises(RuntimeError, match=r"Signs.*fg\.optim\.Bop"):
        stock(layer.parameters(), lr=1e-12, **options).step()
    assert all(torch.equal(before[name], value) for name, value in layer.state_dict().items())
