import gc
import weakref

import numpy as np
import pytest
import torch
from resize_support import snapshot, step, train
from torch import nn, optim

import flexgrad as fg


def matrix():
    return nn.Parameter(torch.arange(6.0).view(3, 2))


def test_the_object_keeps_all_but_its_shape():
    weight, calls = nn.Parameter(torch.randn(2, 5, dtype=torch.float64)), []
    weight.label = "mine"
    weight.register_hook(lambda grad: calls.append(grad.shape))
    weight.register_post_accumulate_grad_hook(lambda p: calls.append(p.grad.shape))
    old, loss = weight.detach().clone(), weight.sum()
    fg.grow(weight, torch.ones(1, 5))
    weight.sum().backward()
    assert calls == [(3, 5), (3, 5)]
    assert (type(weight), weight.dtype, weight.label) == (nn.Parameter, torch.float64, "mine")
    assert torch.equal(weight, torch.cat([old, torch.ones(1, 5)])) and loss.requires_grad


@pytest.mark.parametrize(
    "edit",
    [
        lambda w: fg.grow(w, 1),
        lambda w: fg.shrink(w, [0]),
        lambda w: fg.reindex(w, [2, 1, 0]),
        lambda w: fg.replace(w, torch.ones(3, 2)),
    ],
)
@pytest.mark.parametrize("loss", [torch.sum, lambda w: (w * w).sum(), lambda w: w[1].sum()])
def test_an_old_loss_raises_and_writes_no_gradient(edit, loss):
    weight = matrix()
    old = loss(weight)
    edit(weight)
    with pytest.raises(RuntimeError, match=r"resized|inplace operation"):
        old.backward()
    assert weight.grad is None
    weight.sum().backward()
    assert torch.equal(weight.grad, torch.ones_like(weight))


def test_growing_between_backward_and_step():
    weight, twin = matrix(), matrix()
    adam, twins = optim.Adam([weight]), optim.Adam([twin])
    for _ in range(2):
        step(adam, (weight, torch.ones(3, 2)))
        step(twins, (twin, torch.ones(3, 2)))
    for p in (weight, twin):
        p.square().sum().backward()
    fg.grow(weight, 1, init=9, optimizer=adam)
    adam.step()
    twins.step()
    assert torch.equal(weight[:3], twin) and weight[3].tolist() == [9, 9]


@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("sparse_dims", [0, 1, 2])
def test_a_pending_gradient_follows(dim, sparse_dims):
    weight, gradient = nn.Parameter(torch.zeros(3, 3)), torch.randn(3, 3).tril(-1)
    weight.grad = gradient.to_sparse(sparse_dims) if sparse_dims else gradient.clone()
    fg.reindex(weight, [1, 2, 1], dim)
    expected = gradient.index_select(dim, torch.tensor([1, 2, 1])).index_fill(
        dim, torch.tensor(2), 0
    )
    assert weight.grad.is_sparse == bool(sparse_dims)
    assert torch.equal(weight.grad.to_dense(), expected)


@pytest.mark.parametrize("shape", [(4, 3, 2, 2), (4, 1, 3, 3), (1, 3, 3, 3), (4, 3, 1, 1)])
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_the_memory_format_stays_for_fused_adam(shape, dim, layout):
    weight = nn.Parameter(torch.empty(shape, memory_format=layout).normal_())
    twin = nn.Parameter(weight.detach().contiguous().clone())
    optimizers = {weight: optim.Adam([weight], fused=True), twin: optim.Adam([twin])}
    for index in ([0, 0], [1, 0, 1], [], None):
        gradient = torch.randn(weight.shape)
        for p, optimizer in optimizers.items():
            step(optimizer, (p, gradient))
            if index is None:
                fg.grow(p, 2, dim, optimizer=optimizer)
            else:
                fg.reindex(p, index, dim, optimizer=optimizer)
        torch.testing.assert_close(weight, twin)
        for tensor in (weight, weight.grad, optimizers[weight].state[weight]["exp_avg"]):
            assert tensor.is_contiguous(memory_format=layout) or not tensor.numel()


def test_a_transposed_parameter_stays_transposed():
    weight = nn.Parameter(torch.randn(2, 3).t())
    fg.grow(weight, 2)
    assert weight.stride() == (1, 5)


def test_autocast_forgets_the_old_weight():
    layer = nn.Linear(2, 3)
    with torch.autocast("cpu"):
        layer(torch.ones(1, 2))
        fg.grow(layer, 1)
        assert layer(torch.ones(1, 2)).shape == (1, 4)


def test_an_edit_in_inference_mode_leaves_a_trainable_layer():
    layer = nn.Linear(2, 3)
    adam = train(optim.Adam(layer.parameters()))
    with torch.inference_mode():
        counts = torch.ones(3)
        fg.grow(layer, torch.ones(2, 2), optimizer=adam, also=[counts])
        fg.shrink(layer, torch.tensor([0]), optimizer=adam, also=[counts])
        counts += 1
    fg.grow(layer, 1, optimizer=adam, also=[counts])
    layer(torch.ones(1, 2, requires_grad=True)).sum().backward()
    adam.step()
    assert counts.tolist() == [2, 2, 1, 1, 0]


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.half, torch.cfloat])
def test_plain_leaves_of_any_dtype(dtype):
    tensor = torch.ones(6, dtype=dtype)[::2]
    fg.grow(tensor, [0, 1])
    fg.grow(tensor, 1)
    fg.reindex(tensor, [5, 4, 4, 3])
    assert (tensor.dtype, tensor.tolist()) == (dtype, [0, 1, 1, 0])


def test_a_leaf_that_is_a_view_leaves_its_base_alone():
    base = torch.zeros(6)
    leaf = base.view(3, 2).requires_grad_()
    fg.grow(leaf, 1, init=1)
    leaf.sum().backward()
    assert leaf.grad.shape == (4, 2) and base.tolist() == [0] * 6


@pytest.mark.parametrize(
    "remove",
    [
        [0, 2],
        (0, -1, 2, 2),
        {2, 0},
        range(0, 3, 2),
        slice(None, None, 2),
        [True, False, True],
        np.array([2, 0], dtype=np.int32)[::-1],
        np.array([True, False, True]),
        torch.tensor([[0], [2]]),
        [torch.tensor(0), torch.tensor(2)],
        fg.pack(torch.tensor([True, False, True])),
    ],
)
def test_selections_as_users_write_them(remove):
    weight = matrix()
    fg.shrink(weight, remove)
    assert weight.tolist() == [[2, 3]]


@pytest.mark.parametrize("new", [2, np.int64(2), torch.tensor(2), [[0, 0]] * 2, np.zeros((2, 2))])
def test_counts_and_values_as_users_write_them(new):
    weight = matrix()
    fg.grow(weight, new)
    assert weight.tolist() == [[0, 1], [2, 3], [4, 5], [0, 0], [0, 0]]


def test_given_values_are_copied():
    weight, values = nn.Parameter(torch.zeros(0, 2)), torch.ones(2, 2)
    for edit in (fg.grow, fg.replace):
        edit(weight, values)
        weight.data.zero_()
        assert values.all()


def test_empty_edits_change_nothing_at_all():
    weight = matrix()
    forgotten, loss = train(optim.Adam([weight])), weight.square().sum()
    fg.grow(weight, 0)
    fg.grow(weight, torch.zeros(0, 2))
    fg.shrink(weight, [])
    fg.reindex(weight, [0, 1, 2])
    loss.backward()
    forgotten.step()
    assert forgotten.state[weight]["step"] == 3


def test_shrinking_to_nothing_and_growing_again():
    weight, fresh = matrix(), matrix()
    adam, own = train(optim.Adam([weight])), optim.Adam([fresh])
    fg.shrink(weight, [0, 1, 2], optimizer=adam)
    train(adam)
    fg.grow(weight, fresh, optimizer=adam)
    step(adam, (weight, torch.ones(3, 2)))
    step(own, (fresh, torch.ones(3, 2)))
    torch.testing.assert_close(weight, fresh)


def test_a_hundred_rounds_of_cloning_and_dropping_points():
    shapes = {"means": (3,), "scales": (3,), "turns": (4,), "opacity": (), "colours": (2, 3)}
    points = nn.ParameterDict({name: torch.randn(50, *shape) for name, shape in shapes.items()})
    optimizers = {name: optim.Adam([p], betas=(0.5, 0.9)) for name, p in points.items()}
    ids, moments, retired = torch.arange(1, 51), torch.zeros(50), []
    for _ in range(100):
        moments.lerp_(ids.float(), 0.5)
        for name, p in points.items():
            step(optimizers[name], (p, ids.view(-1, *[1] * (p.ndim - 1))))
        retired += [weakref.ref(o.state[points[n]]["exp_avg"]) for n, o in optimizers.items()]
        index = torch.cat([torch.randperm(50)[:45], torch.randint(50, (5,))])
        fg.reindex([points, ids], index, optimizer=optimizers, also=moments)
        ids += torch.randint(3, (50,))
    gc.collect()
    assert not any(reference() is not None for reference in retired)
    for name, p in points.items():
        state = optimizers[name].state[p]
        torch.testing.assert_close(state["exp_avg"].view(50, -1)[:, -1], moments)
        assert state["flexgrad_ages"].labels[0].numel() == 50


def test_a_dict_grows_by_a_dict():
    points = {"a": matrix(), "b": torch.ones(3), "c": torch.ones(3)}
    fg.grow(points, {"a": [[7, 8]], "b": [5]})
    assert [p[3].tolist() for p in points.values()] == [[7, 8], 5, 0]


BAD = {
    "index too large": (IndexError, "holds 3.*3 entries", lambda w, **k: fg.shrink(w, [3], **k)),
    "index too small": (IndexError, "holds -4", lambda w, **k: fg.reindex(w, [0, -4], **k)),
    "float index": (TypeError, "integers or bools", lambda w, **k: fg.shrink(w, [0.5], **k)),
    "2-D index": (ValueError, "1-D", lambda w, **k: fg.shrink(w, [[0, 1]], **k)),
    "no index": (TypeError, "`remove` must be", lambda w, **k: fg.shrink(w, None, **k)),
    "short mask": (ValueError, r"shape \(3,\)", lambda w, **k: fg.shrink(w, [True], **k)),
    "wide values": (ValueError, r"need shape \(1, 2\)", lambda w, **k: fg.grow(w, [[1] * 3], **k)),
    "flat values": (ValueError, "cannot be appended", lambda w, **k: fg.grow(w, [1, 2], **k)),
    "complex values": (ValueError, "do not fit", lambda w, **k: fg.grow(w, [[1j, 2]], **k)),
    "negative count": (ValueError, "negative", lambda w, **k: fg.grow(w, -1, **k)),
    "float count": (TypeError, "whole number", lambda w, **k: fg.grow(w, 1.0, **k)),
    "no such dim": (IndexError, "no dim 2", lambda w, **k: fg.grow(w, 1, 2, **k)),
    "layer's dim": (TypeError, "for layers", lambda w, **k: fg.grow(w, 1, "in", **k)),
    "bad init": (TypeError, "`init` must", lambda w, **k: fg.grow(w, 1, init="zeros", **k)),
    "non-leaf": (ValueError, "not a leaf", lambda w, **k: fg.grow([w, w * 2], 1, **k)),
    "not a target": (TypeError, "must be a tensor", lambda w, **k: fg.grow([w, "w"], 1, **k)),
    "no target": (ValueError, "is empty", lambda w, **k: fg.grow([], 1, **k)),
    "unequal": (ValueError, "same number", lambda w, **k: fg.shrink([w, torch.ones(4)], [0], **k)),
    "unknown key": (ValueError, "has keys", lambda w, **k: fg.grow({"w": w}, {"v": [[1, 1]]}, **k)),
    "fraction in ints": (
        ValueError,
        "do not fit",
        lambda w, **k: fg.grow([w, torch.arange(3)], [[[1, 1]], [0.5]], **k),
    ),
    "foreign optimizer": (
        ValueError,
        "holds none",
        lambda w, optimizer, also: fg.grow(w, 1, optimizer=optim.SGD([matrix()]), also=also),
    ),
    "not an optimizer": (
        TypeError,
        "`optimizer` takes",
        lambda w, optimizer, also: fg.grow(w, 1, optimizer=[optimizer, w], also=also),
    ),
    "misfit in also": (
        ValueError,
        "`also` has shape",
        lambda w, optimizer, also: fg.grow(w, 1, optimizer=optimizer, also=[also, torch.ones(4)]),
    ),
    "no memory": (RuntimeError, "alloc", lambda w, **k: fg.grow(w, 2**58, **k)),
}


@pytest.mark.parametrize(("error", "message", "call"), BAD.values(), ids=BAD)
def test_bad_input_changes_nothing(error, message, call):
    weight, counts = matrix(), torch.ones(3)
    adam = train(optim.Adam([weight]))
    before, loss = snapshot(weight, adam, counts), weight.square().sum()
    with pytest.raises(error, match=message):
        call(weight, optimizer=adam, also=counts)
    assert snapshot(weight, adam, counts) == before
    loss.backward()
    adam.step()


def test_running_out_of_memory_at_any_point_changes_nothing():
    class Exhausted(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func in (torch.cat, torch.zeros, torch.Tensor.new_empty, torch.Tensor.index_select):
                self.left -= 1
                if self.left < 0:
                    raise torch.OutOfMemoryError
            return func(*args, **(kwargs or {}))

    layer, twin, counts, mode = nn.Linear(2, 3), nn.Linear(2, 3), torch.ones(3), Exhausted()
    adam = train(optim.Adam(layer.parameters()))
    before = snapshot(layer, twin, adam, counts)
    for allowed in range(100):
        mode.left = allowed
        try:
            with mode:
                fg.grow(layer, 1, optimizer=adam, also=[twin, counts])
            break
        except torch.OutOfMemoryError:
            assert snapshot(layer, twin, adam, counts) == before
    assert allowed > 8 and layer.out_features == 4


def test_an_edit_during_backward_is_refused():
    weight = matrix()
    weight.register_hook(lambda _: fg.grow(weight, 1))
    with pytest.raises(RuntimeError, match="during backward"):
        weight.sum().backward()
    assert weight.shape == (3, 2)


@pytest.mark.parametrize("make", [torch.clone, fg.sign], ids=["plain", "packed"])
def test_an_old_loss_raises_though_the_tensor_was_frozen_for_the_edit(make):
    weight = nn.Parameter(make(torch.randn(3)))
    loss = (weight * torch.arange(3.0)).sum()
    fg.reindex(weight.requires_grad_(False), [2, 1, 0])
    assert not weight.requires_grad
    weight.requires_grad_()
    with pytest.raises(RuntimeError, match=r"resized|modified"):
        loss.backward()
    assert weight.grad is None
    weight.sum().backward()
    assert weight.grad.tolist() == [1, 1, 1]


@pytest.mark.parametrize("where", [torch.where, np.nonzero])
def test_indices_in_a_tuple_as_where_returns_them(where):
    weight, mask = matrix(), torch.tensor([True, False, True])
    fg.shrink(weight, where(mask if where is torch.where else mask.numpy()))
    assert weight.tolist() == [[2, 3]]


def test_bytes_that_could_be_a_mask_or_indices_are_refused():
    weight = matrix()
    with pytest.raises(TypeError, match="`remove` is uint8"):
        fg.shrink(weight, torch.tensor([1, 0, 0], dtype=torch.uint8))
    fg.shrink(weight, torch.tensor([1, 0], dtype=torch.uint8))
    assert weight.tolist() == [[4, 5]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8, torch.complex64])
@pytest.mark.parametrize("dim", [0, 1])
def test_large_tensors_keep_their_entries(dtype, dim):
    values = torch.randint(100, (400_002, 3)).to(dtype)
    values = values * 1j if dtype.is_complex else values
    for tensor in (values.clone(), values.clone()[1:], values.clone().conj()):
        before = tensor.clone()
        fg.grow(tensor, torch.ones_like(tensor.narrow(dim, 0, 1)), dim=dim)
        assert torch.equal(tensor.narrow(dim, 0, before.shape[dim]), before)
        assert (tensor.select(dim, -1) == 1).all()
