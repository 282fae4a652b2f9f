import copy
import io
import pickle

import pytest
import torch
from torch import nn
from twins import pair

import flexgrad as fg


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def reloaded(value, **options):
    return torch.load(io.BytesIO(saved(value)), **options)


class Edited:
    """Pickles as a flex tensor whose record has been tampered with."""

    def __init__(self, tensor, version=1, **changes):
        self.rebuild, (_, record) = tensor.__reduce_ex__(2)
        self.arguments = version, {**record, **changes}

    def __reduce_ex__(self, protocol):
        return self.rebuild, self.arguments


ROUTES = [reloaded, copy.deepcopy, copy.copy, torch.clone, lambda t: pickle.loads(pickle.dumps(t))]


@pytest.mark.parametrize("route", ROUTES)
def test_words_that_spell_nan_survive(route):
    patterns = torch.tensor([0x7FC00001, 0x7F800001, -1], dtype=torch.int32)
    twin = route(fg.bits(patterns.view(torch.float32)))
    assert type(twin) is fg.Bits
    assert torch.equal(twin.raw.view(torch.int32), patterns)


@pytest.mark.parametrize("route", ROUTES)
def test_a_view_is_kept_without_its_base(route):
    s, twin = pair(400, 400, kind="signs", requires_grad=False)
    view = route(s.T[3:9, :5].half())
    assert (type(view), view.dtype) == (fg.Signs, torch.float16)
    assert view.tolist() == twin.T[3:9, :5].tolist()
    assert view.untyped_storage().nbytes() <= 24


def test_a_parameter_stays_one():
    weight = reloaded(fg.nn.BinaryLinear(9, 2).weight)
    assert isinstance(weight, nn.Parameter)
    assert weight.requires_grad


@pytest.mark.parametrize("assign", [False, True])
def test_state_dicts_are_packed_and_load(assign):
    layer, other = fg.nn.BinaryLinear(256, 256), fg.nn.BinaryLinear(256, 256)
    layer(torch.randn(2, 256)).sum().backward()
    fg.optim.Bop(layer.parameters()).step()
    assert layer.weight.nbytes == layer.weight.raw.untyped_storage().nbytes() == 8192
    assert len(saved(layer.state_dict())) < 12_000
    other.load_state_dict(reloaded(layer.state_dict()), assign=assign)
    assert type(other.weight) is fg.Signs
    assert torch.equal(other.weight.raw, layer.weight.raw)


def test_float_and_binary_layers_exchange_state():
    binary, dense = fg.nn.BinaryLinear(9, 2), nn.Linear(9, 2, bias=False)
    before = binary.weight.tolist()
    with pytest.raises(RuntimeError, match="cannot hold"):
        binary.load_state_dict(dense.state_dict())
    dense.load_state_dict(binary.state_dict())
    assert dense.weight.tolist() == binary.weight.tolist() == before


def test_map_location():
    assert reloaded(fg.pack([1, 0]), map_location="meta").raw.is_meta


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, "format 2.*Upgrade"),
        ({"storage": (torch.zeros(4, 1, dtype=torch.int32),)}, "damaged"),
        ({"storage": (torch.zeros(3, 2, dtype=torch.int32),)}, "damaged"),
        ({"storage": ()}, "damaged"),
        ({"shape": (4, 10**9)}, "damaged"),
        ({"settings": {"packed_dim": 7}}, "damaged"),
        ({"type": "elsewhere.Unheard"}, "Import the module"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(changes, message):
    with pytest.raises(RuntimeError, match=message):
        reloaded(Edited(fg.pack(torch.ones(4, 64)), **changes))


def test_a_truncated_file_is_refused():
    data = saved(fg.nn.BinaryLinear(256, 256).state_dict())
    with pytest.raises((RuntimeError, ValueError)):
        torch.load(io.BytesIO(data[: len(data) // 2]))
