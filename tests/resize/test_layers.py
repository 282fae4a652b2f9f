import copy
from functools import partial

import pytest
import torch
from resize_support import snapshot, train
from torch import nn, optim
from torch.nn.utils import parametrizations, prune

import flexgrad as fg

# Each is a function of (inputs, outputs), and the number of dims after the channels.
MIXING = {
    "Linear": (nn.Linear, 0),
    **{
        f"{kind}{dims}d-{groups}": (
            partial(getattr(nn, f"{kind}{dims}d"), kernel_size=2, groups=groups),
            dims,
        )
        for kind in ("Conv", "ConvTranspose")
        for dims, groups in [(1, 1), (2, 1), (3, 1), (2, 2)]
    },
}
CHANNELWISE = {
    "BatchNorm1d": (nn.BatchNorm1d, 0),
    "BatchNorm2d-bare": (partial(nn.BatchNorm2d, affine=False, track_running_stats=False), 2),
    "BatchNorm3d-statistics": (partial(nn.BatchNorm3d, affine=False), 3),
    "InstanceNorm1d": (nn.InstanceNorm1d, 1),
    "InstanceNorm2d": (partial(nn.InstanceNorm2d, affine=True, track_running_stats=True), 2),
    "PReLU": (nn.PReLU, 1),
    "depthwise": (lambda n: nn.Conv2d(n, n, 2, groups=n), 2),
    "depthwise-transposed": (lambda n: nn.ConvTranspose1d(n, n, 2, groups=n), 1),
}
NORMS = {
    "LayerNorm": (nn.LayerNorm, 0),
    "LayerNorm-bare": (partial(nn.LayerNorm, elementwise_affine=False), 0),
    "RMSNorm": (nn.RMSNorm, 0),
    "GroupNorm": (partial(nn.GroupNorm, 2), 1),
    "GroupNorm-bare": (partial(nn.GroupNorm, 2, affine=False), 1),
}
RECURRENT = {
    **{kind.__name__: kind for kind in (nn.RNNCell, nn.GRUCell, nn.LSTMCell)},
    **{k.__name__: partial(k, num_layers=2, bidirectional=True) for k in (nn.RNN, nn.GRU, nn.LSTM)},
    "GRU-no-bias": partial(nn.GRU, bias=False),
}


def scrambled(layer):
    for tensor in layer.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.1, 0.6)
    return layer.eval()


def assert_like_new(layer, built, first):
    """`layer` looks like the `built` one, and its checkpoint makes the same of the `first`."""
    assert repr(layer) == repr(built)
    assert {k: v.shape for k, v in built.state_dict().items()} == {
        k: v.shape for k, v in layer.state_dict().items() if "flexgrad" not in k
    }
    fg.load_state_dict(first, layer.state_dict())
    assert repr(first) == repr(built)
    torch.testing.assert_close(first.state_dict(), layer.state_dict())


@pytest.mark.parametrize(("make", "dims"), MIXING.values(), ids=MIXING)
def test_linear_and_convolution_layers(make, dims):
    layer, x = make(6, 8), torch.randn(2, 6, *[3] * dims)
    adam = train(optim.Adam(layer.parameters()))
    x[:, [1, 5]] = 0
    expected, x = layer(x)[:, [1, 2, 3, 4, 5, 7]], x[:, [0, 2, 3, 4]]
    fg.shrink(layer, [0, 6], optimizer=adam)
    fg.shrink(layer, [1, 5], "in", optimizer=adam)
    torch.testing.assert_close(layer(x), expected)
    fg.grow(layer, 4, "in", init=0, optimizer=adam)
    fg.grow(layer, 4, optimizer=adam)
    groups = getattr(layer, "groups", 1)
    x = torch.cat([part for group in x.chunk(groups, 1) for part in (group, group + 1)], 1)
    old = layer(x).unflatten(1, (groups, -1))[:, :, : 6 // groups].flatten(1, 2)
    torch.testing.assert_close(old, expected)
    assert_like_new(layer, make(8, 10), make(6, 8))
    assert layer.state_dict().keys() == {"weight", "bias"}
    train(adam)


@pytest.mark.parametrize(("make", "dims"), CHANNELWISE.values(), ids=CHANNELWISE)
def test_channelwise_layers(make, dims):
    layer, x, index = scrambled(make(4)), torch.randn(3, 4, *[3] * dims), [3, 0, 0]
    expected = layer(x)[:, index]
    fg.reindex(layer, index)
    torch.testing.assert_close(layer(x[:, index]), expected)
    fg.grow(layer, 2, "in")
    torch.testing.assert_close(layer(x[:, [*index, 1, 1]])[:, :3], expected)
    assert_like_new(layer, make(5), make(4))


@pytest.mark.parametrize(("make", "dims"), NORMS.values(), ids=NORMS)
def test_norms_across_channels(make, dims):
    layer, built = scrambled(make(4)), make(6)
    for name, tensor in layer.state_dict().items():
        built.state_dict()[name][:2] = tensor[[0, 3]]
    fg.shrink(layer, [1, 2])
    fg.grow(layer, 4)
    x = torch.randn(3, 6, *[3] * dims)
    assert torch.equal(layer(x), built(x))
    assert_like_new(layer, built, make(4))


def test_a_layer_norm_over_several_dims():
    layer = nn.LayerNorm((2, 3))
    fg.grow(layer, 1)
    fg.grow(layer, 3, dim=0)
    assert layer.normalized_shape == layer.bias.shape == (5, 4)


def outputs(layer, x):
    result = layer(x)
    return result[0] if isinstance(result, tuple) else result


@pytest.mark.parametrize("make", RECURRENT.values(), ids=RECURRENT)
def test_recurrent_layers(make):
    layer, x = make(3, 4), torch.randn(5, 3)
    adam = train(optim.Adam(layer.parameters()))
    expected = outputs(layer, x).view(5, -1, 4)
    fg.grow(layer, 2, init=0, optimizer=adam)
    fg.reindex(layer, [5, 2, 0, 3, 1], optimizer=adam)
    fg.grow(layer, 1, "in", optimizer=adam)
    fg.reindex(layer, [3, 2, 1, 0], "in", optimizer=adam)
    x = torch.cat([x, torch.zeros(5, 1)], 1).flip(1)
    torch.testing.assert_close(
        outputs(layer, x).view(5, -1, 5)[..., 1:], expected[..., [2, 0, 3, 1]]
    )
    fg.grow(layer, 2, optimizer=adam)
    assert all(
        p.abs().amax(0).all() and p.abs().max() < 0.51
        for p in layer.parameters()
        if p.shape[-1] == 4
    )
    assert_like_new(layer, make(4, 7), make(3, 4))
    outputs(layer, x).sum().backward()
    adam.step()


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_an_lstm_with_a_projection():
    make = partial(nn.LSTM, 3, num_layers=2)
    layer, x = make(5, proj_size=2), torch.randn(4, 3)
    expected = layer(x)[0]
    fg.grow(layer, 2, "hidden", init=0)
    fg.grow(layer, 1, init=0)
    torch.testing.assert_close(layer(x)[0][:, :2], expected)
    assert_like_new(layer, make(7, proj_size=3), make(5, proj_size=2))


@pytest.mark.parametrize("kind", [nn.Conv1d, nn.ConvTranspose1d])
def test_a_depthwise_convolution_with_a_multiplier(kind):
    layer, x = kind(3, 6, 2, groups=3), torch.randn(1, 3, 4)
    expected = layer(x)
    fg.shrink(layer, [1], "in")
    torch.testing.assert_close(layer(x[:, [0, 2]]), expected[:, [0, 1, 4, 5]])
    assert_like_new(layer, kind(2, 4, 2, groups=2), kind(3, 6, 2, groups=3))
    fg.shrink(layer, [0, 3])
    torch.testing.assert_close(layer(x[:, [0, 2]]), expected[:, [1, 4]])
    fg.grow(layer, 2)
    assert_like_new(layer, kind(4, 4, 2, groups=4), kind(3, 6, 2, groups=3))


def test_what_grows_with_a_grouped_convolution_grows_in_the_same_places():
    model = nn.Sequential(nn.Conv1d(2, 4, 1, groups=2), nn.BatchNorm1d(4), nn.Conv1d(4, 3, 1))
    x, counts = torch.randn(2, 2, 3), torch.ones(4)
    expected = scrambled(model)(x)
    fg.grow(list(model), 2, ["out", "out", "in"], init=[None, None, 0], also=counts)
    torch.testing.assert_close(model(x), expected)
    assert counts.tolist() == [1, 1, 0, 1, 1, 0]


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_the_padding_row_follows(kind):
    layer = kind(5, 2, padding_idx=3)
    fg.grow(layer, 2)
    fg.grow(layer, 2, "out")
    assert layer.state_dict().keys() == {"weight"}
    assert (layer.weight == 0).all(1).nonzero().tolist() == [
        [3]
    ] and layer.weight.count_nonzero() == 24
    fg.shrink(layer, [0])
    assert_like_new(layer, kind(6, 4, padding_idx=2), kind(5, 2, padding_idx=3))
    fg.shrink(layer, [2])
    assert_like_new(layer, kind(5, 4), kind(5, 2, padding_idx=3))


def test_tied_embedding_and_head():
    embedding, head = nn.Embedding(10, 4), nn.Linear(4, 10)
    head.weight = embedding.weight
    adam = train(optim.Adam(nn.ModuleList([embedding, head]).parameters()))
    fg.grow([embedding, head], 2, optimizer=adam)
    before = embedding.weight.detach().clone()
    adam.zero_grad()
    ids = torch.tensor([10, 11])
    nn.functional.cross_entropy(head(embedding(ids)), ids.flip(0)).backward()
    adam.step()
    assert head.weight is embedding.weight and (head.weight != before)[10:].all()
    assert embedding.num_embeddings == head.out_features == len(head.bias) == len(before) == 12
    fg.grow([embedding, head], [None, torch.ones(1, 4)], optimizer=adam)
    assert embedding.weight[12].tolist() == [1] * 4
    fg.grow(embedding, 1, optimizer=adam)
    with pytest.raises(ValueError, match="resized without the layer"):
        fg.grow(head, 1, optimizer=adam)


def test_new_entries_get_the_layers_own_initialisation():
    linear, table, norm = nn.Linear(100, 1), nn.Embedding(1, 100), scrambled(nn.BatchNorm1d(1))
    fg.grow([linear, table, norm], 200)
    assert 0.09 < linear.weight[1:].abs().max() <= 0.1 and 0.09 < linear.bias[1:].abs().max() <= 0.1
    assert table.weight[1:].std().item() == pytest.approx(1, abs=0.05)
    assert [t[-1].item() for t in norm.state_dict().values() if t.ndim] == [1, 0, 0, 1]
    fg.grow(linear, 300, "in")
    assert 0.049 < linear.weight[:, 100:].abs().max() <= 0.05


def test_init_and_values_for_a_layer():
    linear, norm = nn.Linear(100, 1), nn.BatchNorm1d(1)
    fg.grow([linear, norm], 1, init=0)
    assert not linear.weight[1].any() and linear.bias[1] == 0
    assert (norm.weight[1], norm.running_var[1]) == (0, 1)
    fg.grow(linear, 9, init=nn.init.kaiming_normal_)
    assert linear.weight[2:].abs().max() > 0.2 and 0 < linear.bias[2:].abs().max() <= 0.1
    fg.grow(linear, {"bias": [5]}, init={"weight": 2})
    assert (linear.bias[-1], linear.weight[-1, 0]) == (5, 2)
    fg.grow(linear, torch.full((12, 1), 3.0), "in")
    assert linear.weight[:, -1].tolist() == [3] * 12


def test_replacing_a_layers_weight():
    layer, weight = nn.Linear(5, 4), torch.randn(4, 2)
    adam = train(optim.Adam(layer.parameters()))
    bias = snapshot(layer.bias, adam.state[layer.bias])
    fg.replace(layer, weight, optimizer=adam)
    assert torch.equal(layer.weight, weight) and layer.weight not in adam.state
    assert snapshot(layer.bias, adam.state[layer.bias]) == bias
    fg.replace(layer, torch.ones(7, 100), optimizer=adam)
    assert repr(layer) == repr(nn.Linear(100, 7)) and 0 < layer.bias.abs().max() <= 0.1
    train(adam)


@pytest.mark.parametrize(
    ("first", "built"),
    [
        (nn.Conv2d(4, 4, 3, groups=2), nn.Conv2d(6, 8, 1, groups=2)),
        (nn.Conv2d(4, 4, 3, groups=4), nn.Conv2d(6, 6, 3, groups=6)),
        (nn.ConvTranspose1d(4, 4, 3, groups=2), nn.ConvTranspose1d(6, 8, 1, groups=2)),
        (nn.BatchNorm1d(3), nn.BatchNorm1d(5)),
        (nn.LayerNorm((2, 3)), nn.LayerNorm((4, 5))),
        (nn.GRUCell(2, 3), nn.GRUCell(4, 5)),
    ],
)
def test_replacing_one_tensor_brings_the_others_along(first, built):
    layer = copy.deepcopy(first)
    fg.replace(layer, dict([next(built.named_parameters())]))
    assert_like_new(layer, built, first)


def test_a_users_own_layer():
    class Projection(nn.Module):
        def __init__(self):
            super().__init__()
            self.width = 3
            self.matrix = nn.Parameter(torch.zeros(3, 3))
            self.register_buffer("gain", torch.ones(3))

    class Initialised(Projection):
        def reset_parameters(self):
            nn.init.constant_(self.matrix, self.width)
            self.gain.fill_(1)

    fg.register_layer(Projection, "out", {"matrix": -1, "gain": 0}, size="width")
    fg.register_layer(Projection, "in", {"matrix": 0})
    layer = Initialised()
    fg.grow(layer, 1)
    fg.shrink(layer, [0], "in")
    assert (layer.width, layer.matrix.tolist(), len(layer.gain)) == (4, [[0, 0, 0, 4]] * 2, 4)
    with pytest.raises(ValueError, match="no `reset_parameters`"):
        fg.grow(Projection(), 1)
    layer = Projection()
    fg.grow(layer, 1, init=2)
    assert layer.gain.tolist() == [1, 1, 1, 2]


def masked():
    layer = nn.Linear(2, 3)
    layer.register_buffer("mask", torch.ones(3, 2))
    return layer


BAD = {
    "uneven groups": (
        lambda: nn.Conv1d(4, 8, 1, groups=2),
        "stay in its group",
        partial(fg.shrink, remove=[0, 1]),
    ),
    "across groups": (
        lambda: nn.Conv1d(4, 4, 1, groups=2),
        "stay in its group",
        partial(fg.reindex, index=[2, 3, 0, 1]),
    ),
    "odd shrink": (lambda: nn.Conv1d(4, 8, 1, groups=2), "6 and 8", partial(fg.shrink, remove=[0])),
    "odd grow": (lambda: nn.Conv1d(4, 8, 1, groups=2), "multiple of 2", partial(fg.grow, new=1)),
    "group norm": (lambda: nn.GroupNorm(2, 4), "4 and 6", partial(fg.grow, new=1)),
    "no groups": (
        lambda: nn.Conv1d(2, 2, 1, groups=2),
        "at least one",
        partial(fg.shrink, remove=[0, 1]),
    ),
    "integer dim": (lambda: nn.Linear(2, 3), r"\['out', 'in'\]", partial(fg.grow, new=1, dim=0)),
    "unknown name": (lambda: nn.Linear(2, 3), "that change", partial(fg.grow, new={"b": [1]})),
    "two counts": (
        lambda: nn.Linear(1, 3),
        "same number",
        partial(fg.grow, new={"weight": [[1]], "bias": [1, 2]}),
    ),
    "flat weight": (lambda: nn.Linear(2, 3), "make no Linear", partial(fg.replace, values=[1, 2])),
    "short bias": (
        lambda: nn.Linear(1, 3),
        "make no Linear",
        partial(fg.replace, values={"weight": [[1]], "bias": [1, 2]}),
    ),
    "odd weight": (
        lambda: nn.Conv1d(4, 8, 1, groups=2),
        "groups|no Conv1d",
        partial(fg.replace, values=torch.ones(3, 2, 1)),
    ),
    "unknown": (lambda: nn.Bilinear(2, 2, 2), "Bilinear.*register_layer", partial(fg.grow, new=1)),
    "container": (lambda: nn.Sequential(nn.Linear(2, 3)), "Sequential", partial(fg.grow, new=1)),
    "parametrized": (
        lambda: parametrizations.weight_norm(nn.Linear(2, 3)),
        "ParametrizedLinear",
        partial(fg.grow, new=1),
    ),
    "pruned": (
        lambda: prune.identity(nn.Linear(2, 3), "weight"),
        "weight_orig",
        partial(fg.grow, new=1),
    ),
    "extra tensor": (masked, "'mask'", partial(fg.grow, new=1)),
}


@pytest.mark.parametrize(("make", "message", "call"), BAD.values(), ids=BAD)
def test_bad_input_changes_nothing(make, message, call):
    layer = make()
    adam = train(optim.Adam(layer.parameters()))
    before = snapshot(layer, adam)
    with pytest.raises((ValueError, TypeError), match=message):
        call(layer, optimizer=adam)
    assert snapshot(layer, adam) == before


def test_a_lazy_layer_must_run_first():
    layer = nn.LazyLinear(3)
    with pytest.raises(ValueError, match="Run it once"):
        fg.grow(layer, 1)
    layer(torch.ones(2))
    fg.grow(layer, 1)
    assert layer(torch.ones(2)).shape == (4,)


def test_resetting_a_layers_units():
    layer = nn.GRUCell(2, 3)
    adam = train(optim.Adam(layer.parameters()))
    before = snapshot(layer)
    fg.reset_state(layer, [1], optimizer=adam)
    assert snapshot(layer) == before
    assert (adam.state[layer.bias_ih]["exp_avg"] == 0).tolist() == [False, True, False] * 3
    assert adam.state[layer.weight_hh]["exp_avg"].count_nonzero() == 6 * 2
    fg.reset_state(layer, optimizer=adam)
    assert not adam.state
