import copy
import io

import pytest
import torch
from torch import nn
from twins import assert_near, assert_twins, image_pair

import flexgrad as fg


def float_twin(layer):
    names = "in_channels out_channels kernel_size stride padding dilation groups padding_mode"
    twin = nn.Conv2d(**{n: getattr(layer, n) for n in names.split()}, bias=layer.bias is not None)
    twin.load_state_dict(layer.state_dict())
    return twin


def assert_works(layer):
    assert isinstance(layer.weight, fg.Signs)
    assert isinstance(layer.weight, nn.Parameter)
    assert layer.weight.packed_dim == 1
    twin, x = float_twin(layer), image_pair("signs", 2, layer.in_channels, 6, 7)
    with fg.fallback("error"):
        out = layer(x[0])
        assert out.is_contiguous()
        assert_twins(out, twin(x[1]), x, *zip(layer.parameters(), twin.parameters(), strict=True))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("padding", [0, (2, 1), "same", "valid"])
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
def test_it_is_conv2d(padding, mode):
    assert_works(fg.nn.BinaryConv2d(70, 6, (2, 3), 1, padding, (1, 2), 2, True, mode))


def test_a_new_layer():
    layer = fg.nn.BinaryConv2d(64, 32, 3, padding=1)
    assert layer.bias is None
    assert layer.weight.nbytes == 64 * 32 * 9 // 8
    assert abs(layer.weight.unpack().mean()) < 0.03
    assert repr(layer) == f"Binary{nn.Conv2d(64, 32, 3, padding=1, bias=False)}"


def reloaded(layer, **options):
    file = io.BytesIO()
    torch.save(layer.state_dict(), file)
    file.seek(0)
    fresh = fg.nn.BinaryConv2d(40, 6, layer.kernel_size)
    fresh.load_state_dict(torch.load(file), **options)
    return fresh


def given_rows(layer, **options):
    layer.load_state_dict({"weight": fg.sign(layer.weight.unpack().contiguous())}, **options)
    return layer


@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.parametrize(
    "change",
    [
        copy.deepcopy,
        reloaded,
        given_rows,
        lambda layer: reloaded(layer, assign=True),
        lambda layer: given_rows(layer, assign=True),
        lambda layer: layer.half().float().cpu(),
        lambda layer: layer.to(memory_format=torch.channels_last),
        lambda layer: nn.Sequential(layer).to(memory_format=torch.contiguous_format)[0],
    ],
)
def test_the_weight_stays_packed_along_the_channels(change, kernel):
    layer = fg.nn.BinaryConv2d(40, 6, kernel)
    before = layer.weight.unpack()
    layer = change(layer)
    assert torch.equal(layer.weight.unpack(), before)
    assert_works(layer)


def test_it_is_built_on_the_meta_device():
    layer = fg.nn.BinaryConv2d(40, 6, 3, device="meta").to_empty(device="cpu")
    layer.reset_parameters()
    assert_works(layer)


OPTIMIZERS = [
    lambda params: fg.optim.Bop(params, lr=0.1, threshold=1e-3),
    lambda params: fg.optim.Bop(params, lr=0.1, threshold=1e-3, state_dtype=torch.int8),
    lambda params: fg.optim.Bop(params, lr=0.1, threshold=1e-3, in_backward=True),
    lambda params: fg.optim.Latent(params, lambda s: torch.optim.Adam(s, 0.01, fused=True)),
]


@pytest.mark.parametrize("make_optimizer", OPTIMIZERS)
def test_it_learns_its_teacher_across_resizes(make_optimizer):
    layer = fg.nn.BinaryConv2d(30, 4, 3, padding=1)
    optimizer = make_optimizer(layer.parameters())

    def learn(teacher, steps):
        for _ in range(steps):
            x = fg.sign(torch.randn(8, teacher.in_channels, 8, 8))
            optimizer.zero_grad()
            (layer(x) - teacher(x).detach()).square().mean().backward()
            optimizer.step()
        return (layer.weight.unpack() == teacher.weight.unpack()).float().mean()

    learn(fg.nn.BinaryConv2d(30, 4, 3, padding=1), 1)
    before = layer.weight.unpack()
    fg.grow(layer, 5, "in", optimizer=optimizer)
    fg.grow(layer, 2, optimizer=optimizer)
    fg.shrink(layer, [0], "in", optimizer=optimizer)
    assert torch.equal(layer.weight.unpack()[:4, :29], before[:, 1:])
    assert learn(fg.nn.BinaryConv2d(34, 6, 3, padding=1), 25) > 0.95
    assert_works(layer)


@pytest.mark.parametrize("groups", [2, 8])
def test_groups_resize_like_the_twins(groups):
    layer = fg.nn.BinaryConv2d(8, 8, 3, groups=groups, bias=True)
    twin = float_twin(layer)
    for module in (layer, twin):
        fg.shrink(module, [1, 6], "in")
    assert (layer.groups, layer.out_channels) == (twin.groups, twin.out_channels)
    assert torch.equal(layer.weight.unpack(), twin.weight)
    assert_works(layer)
    fresh = fg.nn.BinaryConv2d(8, 8, 3, groups=groups, bias=True)
    fg.load_state_dict(fresh, layer.state_dict())
    assert_works(fresh)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_it_traces(layout):
    first = fg.nn.BinaryConv2d(3, 36, 3, padding=1)
    second = fg.nn.BinaryConv2d(36, 5, 3, padding=1, padding_mode="reflect")
    model = nn.Sequential(first, nn.BatchNorm2d(36), fg.nn.Sign(), nn.MaxPool2d(2), second).eval()
    x = torch.randn(2, 3, 8, 8).contiguous(memory_format=layout)
    masked = float_twin(second)
    masked.weight.data[:, [2, 33]] = 0
    expected = masked(model[:-1](x).unpack())
    fg.trace(model, x).shrink(first, [2, 33])
    assert (first.out_channels, second.in_channels) == (34, 34)
    assert_near(model(x), expected)
    assert_works(first)
    assert_works(second)


@pytest.mark.parametrize(
    "mistake",
    [
        {"in_channels": -1},
        {"out_channels": 2.0},
        {"kernel_size": 0},
        {"kernel_size": 1.5},
        {"groups": 4},
        {"groups": 0},
        {"padding": "full"},
        {"stride": 2, "padding": "same"},
        {"padding_mode": "mirror"},
    ],
)
def test_a_mistake_is_named(mistake):
    with pytest.raises((TypeError, ValueError), match=f"`{next(iter(mistake))}`"):
        fg.nn.BinaryConv2d(**{"in_channels": 4, "out_channels": 6, "kernel_size": 3} | mistake)


def test_an_assigned_weight_is_packed_along_its_channels():
    layer, signs = fg.nn.BinaryConv2d(64, 8, 3), fg.sign(torch.randn(8, 64, 3, 3))
    layer.weight = weight = torch.nn.Parameter(signs.clone())
    assert layer.weight is weight
    assert (weight.packed_dim, weight.nbytes) == (1, 8 * 64 * 9 // 8)
    assert torch.equal(weight.unpack(), signs.unpack())
