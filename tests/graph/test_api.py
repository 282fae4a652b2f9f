"""Editing through the graph, as a training loop does, and what is refused."""

import copy
import random
from collections import defaultdict, deque
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from graph.support import Net, count, masked, scrambled, silent, snapshot, unchanged
from torch import nn
from torch.testing import assert_close

import flexgrad as fg


def mlp():
    model = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))
    return scrambled(model), torch.randn(16, 5, dtype=torch.float64)


def step(model, optimizer, x):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()


def test_shrink_then_grow_under_one_optimizer():
    model, x = mlp()
    parameters, adam = list(model.parameters()), torch.optim.Adam(model.parameters(), lr=0.01)
    step(model, adam, x)
    moment, twin = adam.state[model[0].weight]["exp_avg"].clone(), copy.deepcopy(model)
    graph = fg.trace(model, x[:1])

    report = graph.shrink(model[0], [1, -2], optimizer=adam)
    twin[3].weight.data[:, [1, 6]] = 0
    assert_close(model(x), twin(x))
    assert_close(adam.state[model[0].weight]["exp_avg"], moment[[0, 2, 3, 4, 5, 7]])
    assert (report.removed, report.parameters_before) == ({"0": [1, 6]}, count(twin))

    with silent():
        report = graph.grow(model[0], 4, optimizer=adam)
    assert_close(model(x), twin(x))
    assert (report.added, report.parameters_after) == ({"0": [6, 7, 8, 9]}, count(model))
    assert (model[0].out_features, model[1].num_features, model[3].in_features) == (10, 10, 10)
    assert model.state_dict().keys() == twin.state_dict().keys()

    incoming = model[0].weight[6:].clone()
    for _ in range(3):
        step(model.train(), adam, x)
    assert model[3].weight[:, 6:].all() and (model[0].weight[6:] != incoming).all()
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))


def test_tracing_leaves_no_mark():
    def forward(m, x):
        m.calls += 1
        m.log.append(x.shape[1])
        m.total += 1
        m.table(torch.tensor([0]))
        return m.net(x.mul_(2)) * random.random() * np.random.rand() * torch.rand(())

    model = Net(forward, net=mlp()[0].train(), calls=0, log=[], unused=nn.Linear(2, 2))
    model.table = nn.Embedding(3, 4, max_norm=0.1)
    model.register_buffer("total", torch.zeros(()))
    model.net[2].eval()
    x = torch.ones(1, 5, dtype=torch.float64)
    loss = model.net(torch.randn(4, 5, dtype=torch.float64)).sum()
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    with unchanged(model):
        fg.trace(model, x)
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]
    assert (np.random.get_state()[1] == states[2]).all()
    assert model.log == [] and (x == 1).all() and all(p.grad is None for p in model.parameters())
    loss.backward()


def test_tracing_leaves_no_mark_in_containers_or_generators():
    def forward(m, x):
        m.queue.append(x)
        m.log["sizes"].append(x.shape[1])
        m.log[len(m.log)].append(0)
        m.names.add(len(m.names))
        m.states[0].add_(1)
        return m.b(m.a(x)) * draw(m)

    def draw(m):
        own, python, *numpy = m.generators
        return torch.rand((), generator=own) + python.random() + sum(g.random() for g in numpy)

    model = Net(forward, a=nn.Linear(3, 4), b=nn.Linear(4, 2), states=[torch.zeros(1)], names={0})
    model.queue, model.log = deque([1], maxlen=1), defaultdict(list, sizes=[])
    model.generators = [torch.Generator(), random.Random(), np.random.RandomState()]
    model.generators.append(np.random.default_rng())
    twin = copy.deepcopy(model)
    fg.trace(model, torch.randn(2, 3)).shrink(model.a, [0])
    for name in ("queue", "log", "names", "states"):
        assert getattr(model, name) == getattr(twin, name)
    assert draw(model) == draw(twin)


@pytest.mark.parametrize("has_run", [False, True])
def test_a_tensor_may_travel_through_a_shared_container(has_run):
    def forward(m, x):
        return m.b(m.a(x)) + m.c(m.features["a"])

    features, x = {}, torch.randn(2, 3, dtype=torch.float64)
    layers = {"a": nn.Linear(3, 4), "b": nn.Linear(4, 2), "c": nn.Linear(4, 2)}
    model = scrambled(Net(forward, features=features, **layers))
    model.a.register_forward_hook(lambda _, __, output: features.update(a=output))
    with torch.no_grad():
        model.b.weight[:, 1] = model.c.weight[:, 1] = 0
    expected = (model.b(h := F.linear(x, model.a.weight, model.a.bias)) + model.c(h)).detach()
    if has_run:
        model(x)
    before = dict(features)
    fg.trace(model, x).shrink(model.a, [1])
    assert model.features is features and features == before
    assert_close(model(x), expected)


def test_edits_within_a_loop_over_the_model():
    model, x = mlp()
    del model[2]  # Its table of children is now an OrderedDict, which notices any change.
    graph = fg.trace(model, x)
    for _ in model.modules():
        graph.shrink(model[0], [0])
    assert model[0].out_features == 4


def test_hooks_for_backward_are_neither_refused_nor_left_behind():
    def forward(m, x):
        m.a.weight.register_hook(seen.append)
        (hidden := m.a(x)).retain_grad()
        hidden.register_hook(seen.append).remove()
        return m.b(hidden)

    seen, model = [], Net(forward, a=nn.Linear(3, 4), b=nn.Linear(4, 2))
    fg.trace(model, torch.randn(2, 3)).shrink(model.a, [0])
    model.a.weight.sum().backward()
    assert not seen


@dataclass
class Result:
    extra: dict


def test_any_inputs_and_outputs():
    def forward(m, batch, *, scale):
        hidden = m.a(batch["x"][0]) * scale
        return torch.distributions.Normal(m.b(hidden), 1), Result({"c": [m.c(hidden)]})

    model = Net(forward, a=nn.Linear(4, 8), b=nn.Linear(8, 4), c=nn.Linear(8, 4))
    report = fg.trace(model, {"x": [torch.randn(2, 4)]}, scale=2.0).prune(0.5)
    assert list(report.removed) == ["a"]
    assert report.skipped == dict.fromkeys("bc", "it is a dim of the model's output")


def test_the_output_layer_grows_but_does_not_shrink():
    model, x = mlp()
    graph, before = fg.trace(model, x), model(x)
    with pytest.raises(ValueError, match="the model's output"):
        graph.shrink(model[3], [0])
    with silent():
        graph.grow("3", 2)
    assert model(x).shape == (16, 5)
    assert_close(model(x)[:, :3], before)


def test_tied_weights_and_bare_parameters():
    def forward(m, ids):
        hidden = m.embed(ids) + m.position[: ids.shape[1]]
        return m.head(hidden + (hidden @ m.up).tanh() @ m.down)

    sizes = {"position": (9, 6), "up": (6, 8), "down": (8, 6)}
    bare = {name: nn.Parameter(torch.randn(size)) for name, size in sizes.items()}
    model = Net(forward, embed=nn.Embedding(10, 6), head=nn.Linear(6, 10), **bare)
    model.head.weight = model.embed.weight
    ids, original = torch.randint(10, (2, 9)), copy.deepcopy(scrambled(model))
    graph = fg.trace(model, ids[:, :4])
    graph.prune(0.5)
    assert (model.position.shape, model.up.shape) == ((9, 3), (3, 4))
    assert_close(before := model(ids), masked(original, model)(ids))
    with silent():
        graph.grow(model.down, 2)
        graph.grow(model.embed, 1)
        graph.grow(model.head, 2)
    assert_close(model(ids)[..., :10], before)
    assert model.head.weight is model.embed.weight
    assert (model.embed.num_embeddings, model.head.in_features) == (12, 4)


def grouped(middle):
    model = nn.Sequential(nn.Conv2d(3, 8, 1), middle, nn.Conv2d(8, 2, 1))
    return scrambled(model), torch.randn(2, 3, 4, 4, dtype=torch.float64)


@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_groups_lose_equally_many_channels(kind, index):
    model, x = grouped(kind(8, 8, 3, groups=2))
    graph, original = fg.trace(model, x), copy.deepcopy(model)
    with unchanged(model):
        with pytest.raises(ValueError, match=r"lose \[2, 0\].*nearest valid choice is \[1, 4\]"):
            graph.shrink(model[index], [1, 2])
        with pytest.raises(ValueError, match=r"lose \[4, 0\]"):
            graph.shrink(model[index], range(4))
        with pytest.raises(ValueError, match="nearest valid count is 4"):
            graph.grow(model[index], 3)
    graph.shrink(model[index], [0, 6])
    assert_close(model(x), masked(original, model)(x))
    graph.prune(0.6)
    assert (model[1].in_channels, model[1].out_channels)[index] == 2
    graph.grow(model[index], 4)
    assert model[1].groups == 2


def test_doubling_keeps_a_norms_statistics():
    model, x = grouped(nn.GroupNorm(2, 8))
    graph = fg.trace(model, x)
    graph.shrink(model[0], [0, 7])
    before = model(x)
    with pytest.warns(UserWarning, match="`group_norm` in 1 mixes"):
        graph.grow(model[0], 6)
    assert_close(model(x), before)


def test_a_depthwise_layer_that_is_applied_as_a_function():
    def forward(m, x):
        return F.conv2d(x, m.conv.weight, m.conv.bias, groups=x.shape[1])

    model, x = grouped(Net(forward, conv=nn.Conv2d(8, 8, 3, groups=8)))
    fg.trace(model, x).prune(0.25)
    assert (model[1].conv.in_channels, model[1].conv.groups) == (6, 6)


def test_a_parametrized_layer_is_pruned_and_reloaded():
    def build():
        return grouped(nn.utils.parametrizations.weight_norm(nn.Conv2d(8, 8, 3)))

    (model, x), (fresh, _) = build(), build()
    fg.trace(model, x).prune(0.25)
    fg.load_state_dict(fresh, model.state_dict())
    assert fresh[1].weight.shape == (6, 6, 3, 3)
    assert_close(fresh(x), model(x))


def test_down_to_one_unit_and_back():
    model, x = grouped(nn.Conv2d(8, 8, 3, groups=8))
    graph = fg.trace(model, x)
    graph.shrink(model[0], range(7))
    before = model(x)
    graph.grow(model[1], 5)
    assert_close(model(x), before)
    assert model[1].groups == 6

    tiny = nn.Sequential(nn.Linear(2, 1), nn.BatchNorm1d(1), nn.Tanh(), nn.Linear(1, 1))
    assert fg.trace(tiny, torch.randn(1, 2)).grow(tiny[0], 3).added == {"0": [1, 2, 3]}


@pytest.mark.parametrize("packed", [True, False])
def test_binary_consumers_grow_in_pairs_that_cancel(packed):
    def latent(m, x):
        return F.linear(fg.sign(x).bits().signs().unpack(), fg.sign(m.weight))

    last = (
        fg.nn.BinaryLinear(70, 3)
        if packed
        else Net(latent, weight=nn.Parameter(torch.randn(3, 70)))
    )
    model = nn.Sequential(fg.nn.BinaryLinear(9, 70), nn.BatchNorm1d(70), fg.nn.Sign(), last).eval()
    x = torch.randn(8, 9)
    graph, hidden, weight = fg.trace(model, x), model[:3](x).unpack(), fg.sign(last.weight).unpack()
    graph.shrink(model[0], range(9))
    assert_close(before := model(x), hidden[:, 9:] @ weight[:, 9:].T)
    with pytest.warns(UserWarning, match="binary weights"):
        graph.grow(model[0], 40)
    assert_close(model(x), before)
    with pytest.warns(UserWarning, match="one is left over.*changed by up to 1"):
        graph.grow(model[0], 1)
    graph.prune(0.5)
    assert isinstance(model[0].weight, fg.Signs) and model[0].weight.shape == (51, 9)


def test_code_on_packed_storage_pins():
    model = Net(
        lambda m, x: m.b(m.a(x) + m.a.weight.raw.sum()),
        a=fg.nn.BinaryLinear(4, 8),
        b=nn.Linear(8, 2),
    )
    assert "packed storage" in fg.trace(model, torch.randn(2, 4)).prune(0.5).skipped["a"]


def test_twins_and_side_statistics_follow():
    model, x = mlp()
    average, usage = torch.optim.swa_utils.AveragedModel(model), torch.arange(8.0)
    graph = fg.trace(model, x)
    graph.shrink(model[0], np.arange(8) < 2, also=[average, usage])
    graph.grow(model[0], 1, also=[average, usage])
    assert usage.tolist() == [2, 3, 4, 5, 6, 7, 0]
    assert snapshot(average.module) == snapshot(model)


def test_layers_that_run_only_in_training_follow():
    def forward(m, x):
        hidden = m.a(x)
        return (m.b(hidden), m.aux(hidden)) if m.training else m.b(hidden)

    model = Net(forward, a=nn.Linear(4, 8), b=nn.Linear(8, 2), aux=nn.Linear(8, 2))
    fg.trace(model, torch.randn(2, 4)).prune(0.5)
    assert (model.aux.in_features, model.aux.out_features) == (4, 2)


def test_a_run_that_learned_values_steer():
    def forward(m, x):
        hidden = m.a(x)
        result = torch.zeros_like(x)
        for i, expert in enumerate(m.experts):
            (rows,) = torch.where(m.router(hidden).argmax(1) == i)
            result.index_add_(0, rows, expert(hidden[rows]))
        return result

    experts = nn.ModuleList(nn.Sequential(nn.Linear(8, 6), nn.Linear(6, 4)) for _ in range(2))
    model = scrambled(Net(forward, a=nn.Linear(4, 8), router=nn.Linear(8, 2), experts=experts))
    x, original = torch.randn(20, 4, dtype=torch.float64), copy.deepcopy(model)
    assert len(fg.trace(model, x).prune(0.5).removed) == 3
    assert_close(model(x), masked(original, model)(x))


def test_a_group_prints_its_ties_units_and_pins():
    model, x = grouped(nn.Conv2d(8, 8, 3, groups=2, bias=False))
    graph = fg.trace(model, x)
    assert str(graph.group(model[1])).splitlines() == [
        "1: 8 outputs",
        "  8 units of 1, in 2 groups that stay equal (from `conv2d` in 1)",
        "    1.weight (8, 4, 3, 3), dim 0",
        "    2.weight (2, 8, 1, 1), dim 1",
    ]
    assert "can only grow: it is a dim of the model's output" in str(graph.group(model[2]))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda g: g.shrink("0", range(8)), ValueError, "every output"),
        (lambda g: g.shrink("0", [8]), IndexError, "out of range"),
        (lambda g: g.shrink("0", [True]), ValueError, "mask"),
        (lambda g: g.shrink("9", [0]), ValueError, "no module or parameter"),
        (lambda g: g.shrink(nn.Linear(5, 8), [0]), ValueError, "not part of the traced model"),
        (lambda g: g.shrink(0, [0]), TypeError, "Expected a module"),
        (lambda g: g.shrink("0", [0], also=torch.ones(5)), ValueError, "also"),
        (lambda g: g.grow("0", -1), ValueError, "`count`"),
        (lambda g: g.grow("0", 1.5), TypeError, "`count`"),
        (lambda g: g.prune(1), ValueError, "`ratio`"),
        (lambda g: g.prune(-0.1), ValueError, "`ratio`"),
        (lambda g: g.prune(float("nan")), ValueError, "`ratio`"),
        (lambda g: g.prune("half"), TypeError, "`ratio`"),
        (lambda g: g.prune(0.5, round_to=0), ValueError, "`round_to`"),
        (lambda g: g.prune(0.5, scope="all"), ValueError, "`scope`"),
        (lambda g: g.prune(0.5, importance="l3"), ValueError, "`importance`"),
        (lambda g: g.prune(0.5, importance="taylor"), ValueError, "needs gradients"),
        (lambda g: g.prune(0.5, importance=lambda _: [1]), ValueError, "each of the 8 units"),
        (lambda g: g.prune(0.5, importance=lambda _: [np.nan] * 8), ValueError, "NaN"),
    ],
)
def test_bad_input_changes_nothing(call, error, message):
    model, x = mlp()
    graph = fg.trace(model, x)
    with unchanged(model), pytest.raises(error, match=message):
        call(graph)
    graph.shrink("0", [0])


def test_empty_edits_do_nothing():
    model, x = mlp()
    graph = fg.trace(model, x)
    with unchanged(model):
        graph.shrink("0", []), graph.grow("0", 0), graph.prune(0, round_to=3)


def test_a_layer_that_the_example_never_reached():
    model = Net(lambda m, x: m.net(x), net=mlp()[0], spare=nn.Linear(8, 4))
    graph = fg.trace(model, mlp()[1])
    with pytest.raises(ValueError, match="never reached spare"):
        graph.shrink(model.spare, [0])
    with pytest.warns(UserWarning, match="never reached spare.weight"):
        graph.shrink(model.net[0], [0])


@pytest.mark.parametrize(
    "change",
    [
        lambda model: fg.shrink(model[3], [0]),
        lambda model: model.__setitem__(2, nn.Tanh()),
        lambda model: model.append(nn.Tanh()),
        lambda model: setattr(model[0], "bias", nn.Parameter(torch.zeros(8))),
    ],
)
def test_a_stale_graph_is_refused(change):
    model, x = mlp()
    graph = fg.trace(model, x)
    change(model)
    with unchanged(model), pytest.raises(RuntimeError, match="stale"):
        graph.prune(0.5)


@pytest.mark.parametrize(
    "op", [lambda x: x if x.shape[1] > 7 else x.flip(1), lambda x: x.view(-1, [8][x.shape[1] < 8])]
)
def test_an_edit_that_fails_its_check_is_undone(op):
    model, x = mlp()
    model[2] = Net(lambda m, x: x if x.shape[1] > 7 else op(x))
    adam = torch.optim.Adam(model.parameters())
    step(model, adam, x)
    graph, loss = fg.trace(model, x), model(x).sum()
    with unchanged(model), pytest.raises(RuntimeError, match="Nothing was edited"):
        graph.shrink(model[0], [0], optimizer=adam)
    loss.backward()
    adam.step()
    graph.grow(model[0], 1, optimizer=adam)
    assert model[3].in_features == 9


@pytest.mark.parametrize("kind", [nn.Conv1d, nn.ConvTranspose1d])
def test_a_consumer_under_a_weight_norm_grows(kind):
    last = nn.utils.parametrizations.weight_norm(kind(4, 2, 3))
    model = scrambled(nn.Sequential(nn.Conv1d(3, 4, 1), nn.Tanh(), last))
    x = torch.randn(2, 3, 5, dtype=torch.float64)
    before = model(x)
    with silent():
        fg.trace(model, x).grow(model[0], 2)
    assert_close(model(x), before)
    sgd = torch.optim.SGD(model.parameters(), lr=0.1)
    step(model, sgd, x)
    step(model, sgd, x)
    assert model[0].weight.grad[4:].all()


def test_growth_that_gives_nan_is_undone():
    def forward(m, x):
        return m.a(x) @ (m.w / m.w.norm(dim=1, keepdim=True))

    model = Net(forward, a=nn.Linear(3, 4), w=nn.Parameter(torch.randn(4, 2)))
    with unchanged(model), pytest.raises(ValueError, match="NaN"):
        fg.trace(model, torch.randn(2, 3)).grow(model.a, 1)


WRITES = {
    "in place": lambda m: m.a.weight.clamp_(-0.01, 0.01),
    "a view of data": lambda m: m.a.weight.data.t().mul_(2),
    "new data": lambda m: setattr(m.c.weight, "data", m.c.weight.data.sign()),
    "item": lambda m: m.c.weight.__setitem__(0, 1.0),
    "out": lambda m: torch.neg(m.c.bias, out=m.c.bias),
    "init": lambda m: nn.init.normal_(m.a.bias),
    "packed": lambda m: m.binary.weight.raw.bitwise_not_(),
    "attribute": lambda m: m.calls.__iadd__(1),
}


@pytest.mark.parametrize("write", WRITES)
def test_what_forward_writes_to_its_weights_is_undone(write):
    def forward(m, x):
        WRITES[write](m)
        return m.b(m.a(x))

    model = Net(forward, a=nn.Linear(3, 4), b=nn.Linear(4, 2), calls=torch.zeros(()))
    model.c, model.binary = nn.Linear(2, 2), fg.nn.BinaryLinear(8, 2)
    with unchanged(model):
        graph = fg.trace(model, torch.randn(2, 3))
    rows = model.a.weight[1:].clone()
    with unchanged(model.c), unchanged(model.binary):
        graph.shrink(model.a, [0])
    assert torch.equal(model.a.weight, rows) and model.calls == 0


def test_a_bias_that_is_never_used_follows_its_weight():
    model = Net(lambda m, x: m.b(F.linear(x, m.a.weight)), a=nn.Linear(3, 4), b=nn.Linear(4, 2))
    fresh, bias = copy.deepcopy(model), model.a.bias[1:].clone()
    with silent():
        fg.trace(model, torch.randn(2, 3)).shrink(model.a, [0])
    fg.load_state_dict(fresh, model.state_dict())
    assert torch.equal(fresh.a.bias, bias)


def test_a_warning_that_is_an_error_changes_nothing():
    model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 2))
    adam, x = torch.optim.Adam(model.parameters()), torch.randn(3, 4)
    model(x).sum().backward()
    adam.step()
    graph = fg.trace(model, x)
    with unchanged(model), silent(), pytest.raises(UserWarning, match="mixes all units"):
        graph.grow(model[0], 2, optimizer=adam)
    adam.step()
    with pytest.warns(UserWarning, match="mixes all units") as caught:
        graph.grow(model[0], 2, optimizer=adam)
    assert caught[0].filename == __file__ and model[2].in_features == 10


def test_constant_weights_may_steer_the_run():
    def forward(m, x):
        hidden = m.a(x)
        return m.b(hidden.flip(1) if torch.nn.functional.linear(x, m.ones).any() else hidden)

    model = Net(forward, a=nn.Linear(4, 8), b=nn.Linear(8, 2), ones=torch.ones(1, 4))
    assert "`flip`" in fg.trace(model, torch.ones(2, 4)).group(model.a).pins[0]
