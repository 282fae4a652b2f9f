import copy
import io

import pytest
import torch
from resize_support import ELEMENTWISE, snapshot, step, train
from torch import nn, optim

import flexgrad as fg


def through_a_file(saved):
    file = io.BytesIO()
    torch.save(saved, file)
    file.seek(0)
    return torch.load(file)


def build():
    return nn.Sequential(
        nn.Embedding(6, 3, padding_idx=2), nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)
    )


def fit(model, optimizer):
    for _ in range(3):
        optimizer.zero_grad()
        (model(torch.arange(5)).flatten() - torch.arange(5)).square().sum().backward()
        optimizer.step()


@pytest.mark.parametrize(
    "name", ["Adam", "AdamW-fused", "NAdam", "Adagrad-decay", "ASGD", "Anchored"]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_resumed_run_equals_one_that_never_stopped(name, dtype):
    model, resumed = build().to(dtype), build().to(dtype)
    optimizer, resumeds = (ELEMENTWISE[name](m.parameters()) for m in (model, resumed))
    if dtype == torch.bfloat16 and name in ("NAdam", "ASGD"):
        pytest.skip("The stock load rounds their scalar state to bfloat16.")
    fit(model, optimizer)
    fg.grow(list(model[1:]), 2, ["out", "out", "in"], optimizer=optimizer)
    fg.shrink(model[0], [0], optimizer=optimizer)
    fit(model, optimizer)
    saved = through_a_file([model.state_dict(), optimizer.state_dict()])
    report = fg.load_state_dict(resumed, saved[0])
    fg.load_state_dict(resumeds, saved[1])
    assert report.resized["1.weight"] == ((4, 3), (6, 3)) and not report.missing_keys
    fit(model, optimizer)
    fit(resumed, resumeds)
    assert snapshot(resumed) == snapshot(model)


def test_going_back_to_a_checkpoint_from_before_the_edits():
    model = build()
    adam = train(optim.Adam(model.parameters()))
    saved, before = copy.deepcopy([model.state_dict(), adam.state_dict()]), repr(model)
    fg.shrink(model[0], [0], optimizer=adam)
    fg.load_state_dict(model, saved[0])
    assert repr(model) == before and model.state_dict().keys() == saved[0].keys()
    with pytest.raises(RuntimeError, match="no longer lines up"):
        adam.step()
    fg.load_state_dict(adam, saved[1])
    fit(model, adam)
    assert saved[1]["state"][0]["step"] == 2


def test_the_extra_entry_survives_copies_and_stock_loads():
    layer, other = nn.Embedding(4, 2, padding_idx=1), nn.Embedding(4, 2, padding_idx=1)
    fg.reindex(layer, [1, 0, 2, 3])
    saved = copy.deepcopy(layer).state_dict()
    assert all(isinstance(value, torch.Tensor) for value in saved.values())
    with pytest.raises(RuntimeError, match="Unexpected key"):
        other.load_state_dict(saved)
    fg.reindex(layer, [1, 2, 3, 0])
    layer.load_state_dict(saved)
    assert layer.padding_idx == 0


def entry(text):
    return torch.tensor(list(text.encode()), dtype=torch.uint8)


def test_the_saved_format():
    layer = nn.Embedding(4, 2, padding_idx=1)
    fg.shrink(layer, [0])
    expected = entry('{"sizes": {"padding_idx": 0}, "version": 1}')
    assert torch.equal(layer.state_dict()["_flexgrad_sizes"], expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"extra": torch.ones(1)}, "Unexpected key"),
        ({"3.bias": "text"}, "expected torch.Tensor"),
        ({"1.weight": torch.ones(5)}, "make no Linear"),
        ({"1.bias": torch.ones(9)}, "make no Linear"),
        ({"0._flexgrad_sizes": entry("{")}, "damaged"),
        ({"0._flexgrad_sizes": entry('{"version": 2, "sizes": {}}')}, "Upgrade"),
        ({"0._flexgrad_sizes": entry('{"version": 1, "sizes": {"forward": 1}}')}, "not a size"),
    ],
)
def test_a_failed_load_changes_nothing(change, message):
    model, other = build(), build()
    adam = train(optim.Adam(model.parameters()))
    fg.grow(other[1], 1)
    fg.shrink(other[0], [0])
    before = snapshot(model, adam)
    with pytest.raises((RuntimeError, ValueError), match=message):
        fg.load_state_dict(model, {**other.state_dict(), **change})
    assert snapshot(model, adam) == before


def test_a_lenient_load_reports_keys():
    layer = nn.Linear(2, 3)
    report = fg.load_state_dict(layer, {"weight": torch.ones(3, 5), "other": 1}, strict=False)
    assert report == (["bias"], ["other"], {"weight": ((3, 2), (3, 5))}) and layer.in_features == 5


@pytest.mark.parametrize("make", [optim.Adam, optim.Adafactor, ELEMENTWISE["Lion"]])
def test_the_optimizer_is_loaded_after_the_model(make):
    saved = train(make(nn.Linear(2, 4, bias=False).parameters())).state_dict()
    optimizer = make(nn.Linear(2, 3, bias=False).parameters())
    with pytest.raises(ValueError, match="Load the model first"):
        fg.load_state_dict(optimizer, saved)
    assert not optimizer.state


def test_loaded_state_takes_the_parameters_memory_format():
    first = nn.Parameter(torch.randn(2, 3, 2, 2))
    adam = train(optim.Adam([first], fused=True))
    second = nn.Parameter(first.detach().contiguous(memory_format=torch.channels_last))
    loaded = optim.Adam([second], fused=True)
    fg.load_state_dict(loaded, adam.state_dict())
    step(adam, (first, torch.ones(())))
    step(loaded, (second, torch.ones(())))
    torch.testing.assert_close(second, first)
