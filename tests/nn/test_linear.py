import pytest
import torch
from torch import nn
from twins import assert_twins

import flexgrad as fg


@pytest.mark.parametrize("prepare", [fg.nn.Sign(), lambda x: fg.pack(x > 0), lambda x: x])
def test_it_is_a_linear_layer_with_signs(prepare):
    layer, twin = fg.nn.BinaryLinear(70, 9, bias=True), nn.Linear(70, 9)
    twin.load_state_dict(layer.state_dict())
    x = prepare(torch.randn(2, 3, 70))
    with fg.fallback("error"):
        out = layer(x)
    assert_twins(out, twin(x + 0), (layer.weight, twin.weight), (layer.bias, twin.bias))


def test_weights_are_fair_seeded_single_bits():
    layer = fg.nn.BinaryLinear(1000, 100)
    assert layer.bias is None
    assert layer.weight.nbytes == 100 * 128
    assert layer.weight.mean(0).abs().max() < 0.5
    assert fg.bits(layer.weight.raw)[:, 1000:].sum() == 0
    torch.manual_seed(0)
    assert torch.equal(fg.nn.BinaryLinear(1000, 100).weight.raw, layer.weight.raw)


def test_repr_and_factory_arguments():
    layer = fg.nn.BinaryLinear(5, 3, bias=True, device="meta", dtype=torch.bfloat16)
    assert repr(layer) == "BinaryLinear(in_features=5, out_features=3, bias=True)"
    assert {(p.dtype, p.is_meta) for p in layer.parameters()} == {(torch.bfloat16, True)}
    assert repr(fg.nn.Sign()) == "Sign(estimator='clipped')"


def test_bad_arguments():
    with pytest.raises(ValueError, match="`in_features`"):
        fg.nn.BinaryLinear(-1, 3)
    with pytest.raises(TypeError, match="`out_features`"):
        fg.nn.BinaryLinear(3, 2.0)
    with pytest.raises(ValueError, match="`estimator`"):
        fg.nn.Sign("ste")
