import copy

import pytest
import torch
from torch import nn
from twins import assert_twins

import flexgrad as fg


def network():
    body = nn.Sequential(
        nn.Conv2d(4, 6, 3, 2, 1, groups=2, padding_mode="reflect"),
        nn.Conv2d(6, 5, 3, padding="same"),
    )
    return nn.Sequential(nn.Conv2d(3, 4, 1), body, nn.Flatten(), nn.Linear(45, 2))


def binary_names(model):
    kinds = (fg.nn.BinaryLinear, fg.nn.BinaryConv2d)
    return [name for name, module in model.named_modules() if isinstance(module, kinds)]


def test_it_equals_the_float_model_with_signs_for_weights():
    model = network().eval()
    twin, layers, calls = copy.deepcopy(model), list(model.modules()), []
    for weight in twin.parameters():
        if weight.dim() > 1:
            weight.data = torch.where(weight >= 0, 1.0, -1.0)
    model[3].register_forward_hook(lambda *args: calls.append("hook"))
    assert fg.nn.binarize(model) is model
    x = torch.randn(2, 3, 6, 6)
    assert_twins(model(x), twin(x), *zip(model.parameters(), twin.parameters(), strict=True))
    assert list(model.modules()) == layers
    assert (calls, model[0].training) == (["hook"], False)
    assert binary_names(model) == ["0", "1.0", "1.1", "3"]


@pytest.mark.parametrize(
    ("skip", "expected"),
    [
        (lambda model: "1", ["0", "3"]),
        (lambda model: ["0", "*.1"], ["1.0", "3"]),
        (lambda model: model[1], ["0", "3"]),
        (lambda model: [model[0], nn.Linear], ["1.0", "1.1"]),
        (lambda model: nn.Conv2d, ["3"]),
    ],
)
def test_skip(skip, expected):
    model = network()
    assert binary_names(fg.nn.binarize(model, skip=skip(model))) == expected


def test_a_bare_layer_keeps_its_dtype_and_stays_frozen():
    layer = fg.nn.binarize(nn.Linear(5, 3).half().requires_grad_(False))
    assert type(layer) is fg.nn.BinaryLinear
    assert (layer.weight.dtype, layer.weight.requires_grad) == (torch.float16, False)


def test_a_transformer_layer_trains():
    layer = fg.nn.binarize(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True))
    assert binary_names(layer) == ["linear1", "linear2"]
    x = torch.randn(2, 3, 8)
    expected = layer.eval()(x)
    with torch.no_grad():
        torch.testing.assert_close(layer(x), expected)
    expected[0, 0, 0].backward()
    assert layer.linear1.weight.grad.any()


def test_ties_hold_or_are_refused():
    model = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 9), nn.Embedding(9, 4)])
    model[1].weight, model[2].weight = model[0].weight, model[3].weight
    with pytest.raises(ValueError, match="`2` shares its weight with `3`"):
        fg.nn.binarize(model)
    assert binary_names(model) == []
    fg.nn.binarize(model, skip="2")
    assert model[0].weight is model[1].weight


def test_bad_arguments_change_nothing():
    model = network()
    with pytest.raises(ValueError, match="'head'"):
        fg.nn.binarize(model, skip="head")
    with pytest.raises(TypeError, match="`skip`"):
        fg.nn.binarize(model, skip=[0])
    nn.utils.spectral_norm(model[3])
    with pytest.raises(ValueError, match="`3` is not a plain float parameter"):
        fg.nn.binarize(model)
    assert binary_names(model) == []


def test_a_name_is_not_read_as_a_pattern():
    model = nn.ModuleDict({"head[0]": nn.Linear(2, 2), "head0": nn.Linear(2, 2)})
    assert binary_names(fg.nn.binarize(model, skip="head[0]")) == ["head0"]
