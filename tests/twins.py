"""Packed tensors beside plain-float twins, which serve as the oracle."""

import numpy as np
import torch

import flexgrad as fg


def dirty_words(is_set, dtype=torch.int32):
    """Pack with NumPy, and fill the padding with noise."""
    width = 8 * dtype.itemsize
    *rows, length = is_set.shape
    noise = torch.rand(*rows, -length % width) < 0.5
    data = np.packbits(torch.cat([is_set, noise], -1).numpy(), axis=-1, bitorder="little")
    count = data.shape[-1] // dtype.itemsize
    if data.size == 0:
        return torch.zeros(*rows, count, dtype=dtype)
    return torch.from_numpy(data).clone().view(dtype)


def pair(*shape, kind="bits", word=torch.int32, requires_grad=True):
    """A random packed leaf and a float leaf with the same values."""
    is_set = torch.rand(shape or (1,)) < 0.5
    packed, twin = fg.bits(dirty_words(is_set, word), is_set.shape[-1]), is_set.float()
    if not shape:
        packed, twin = packed[0].clone(), twin[0].clone()
    if kind == "signs":
        packed, twin = packed.signs(), 2 * twin - 1
    return packed.requires_grad_(requires_grad), twin.requires_grad_(requires_grad)


def floats(*shape):
    leaf = torch.randn(shape, requires_grad=True)
    return leaf, leaf.detach().clone().requires_grad_()


def image_pair(kind, *shape, channels_last=False):
    """A "signs", "bits" or "floats" leaf and its twin, both in one memory format."""
    if not channels_last:
        return floats(*shape) if kind == "floats" else pair(*shape, kind=kind, word=torch.uint8)
    ours, twin = (t.detach() for t in image_pair(kind, shape[0], *shape[2:], shape[1]))
    if kind == "floats":
        ours = ours.movedim(-1, 1)
    else:
        ours = type(ours)(ours.raw, shape=shape, packed_dim=1)
    return ours.requires_grad_(), twin.movedim(-1, 1).requires_grad_()


def values(tensor):
    return tensor.unpack() if isinstance(tensor, fg.FlexTensor) else tensor


def assert_near(actual, expected):
    """Equal to within 1e-5 of the largest entry."""
    scale = expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5 * max(scale, 1e-3))


def assert_twins(result, twin, *pairs):
    """Compare two results, and their gradients by each pair of inputs."""
    assert_near(values(result), twin)
    upstream = torch.randn(twin.shape, dtype=twin.dtype)
    ours, theirs = zip(*pairs, strict=True)
    actual = torch.autograd.grad(result, ours, upstream, materialize_grads=True)
    expected = torch.autograd.grad(twin, theirs, upstream, materialize_grads=True)
    for grad, wanted in zip(actual, expected, strict=True):
        assert type(grad) is torch.Tensor
        assert_near(grad, wanted)


def shifted(twin, count):
    """Entry i moves to i + count, by a product with an off-diagonal matrix."""
    length = twin.shape[-1]
    return twin @ torch.from_numpy(np.eye(length, k=max(-length, min(count, length)), dtype="f"))


def saved_bytes(compute):
    """The bytes that autograd saves while `compute` runs."""
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.nbytes) or t, lambda t: t
    ):
        compute()
    return sum(sizes)
