"""Flex tensors as arguments and results."""

import weakref

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import flexgrad as fg

NIBBLES = torch.arange(0, 32, 4)


def dequantize(words):
    return ((words.unsqueeze(-1) >> NIBBLES) & 15).view(8, 16).float() - 8


class NibbleLinear(fg.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ dequantize(weight).T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ dequantize(weight), grad.T @ x


def random_words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def test_a_four_bit_weight_gets_the_gradient_of_its_dequantised_twin():
    words, x = random_words(16), torch.randn(3, 16, requires_grad=True)
    weight, twin = fg.wrap(words, (8, 16), requires_grad=True), dequantize(words).requires_grad_()
    NibbleLinear.apply(x, weight).square().sum().backward()
    assert type(weight.grad) is torch.Tensor
    assert_close((x.grad, weight.grad), torch.autograd.grad((x @ twin.T).square().sum(), (x, twin)))


def arriving(argument, names=False):
    seen = []

    class Look(fg.Function):
        raw = names

        @staticmethod
        def forward(ctx, x, other=None):
            seen.extend([x, ctx.spec("x")])

    Look.apply(argument)
    assert type(seen[0]) is torch.Tensor
    return seen


@pytest.mark.parametrize("names", [True, ("x",), ["other", "x"], "x"])
def test_named_bits_arrive_as_their_words(names):
    words = torch.randn(2, 10)
    got, spec = arriving(fg.bits(words, requires_grad=True), names)
    assert got is words
    assert (spec.type, spec.shape, spec.dtype) == (fg.Bits, (2, 320), torch.float32)


@pytest.mark.parametrize("names", [False, ("other",)])
def test_other_bits_arrive_as_values(names):
    got, spec = arriving(fg.sign(torch.tensor([2.0, -3.0]).double()), names)
    assert got.tolist() == [1, -1] and got.dtype == torch.float64 and spec.type is fg.Signs


def test_that_unpacking_is_reported():
    with fg.fallback("error"), pytest.raises(RuntimeError, match=r"Look\.apply"):
        arriving(fg.pack([1, 0]))


@pytest.mark.parametrize(
    "view", [lambda b: b, lambda b: b.T, lambda b: b[1:, 3:40], lambda b: b[::2], lambda b: ~b]
)
def test_raw_bits_are_rows_along_the_last_dim_with_clear_padding(view):
    bits = view(fg.bits(random_words(5, 3), 45))
    got, _ = arriving(bits, True)
    rows = np.unpackbits(got.view(torch.uint8).numpy(), axis=-1, bitorder="little")
    assert got.is_contiguous() and got.shape[-1] == -(-bits.shape[-1] // 32)
    assert rows[:, : bits.shape[-1]].tolist() == bits.tolist()
    assert not rows[:, bits.shape[-1] :].any()


def test_opaque_and_integer_arguments_always_arrive_raw():
    data = torch.arange(4, dtype=torch.int8)
    assert arriving(fg.wrap(data, (2, 9)))[0] is data
    assert arriving(fg.ints(data, requires_grad=True))[0] is data
    assert arriving(fg.ints(data)[::2])[0].tolist() == [0, 2]


@pytest.mark.parametrize(("names", "error"), [(("y",), ValueError), (3, TypeError)])
def test_a_bad_raw_is_refused_when_the_class_is_defined(names, error):
    with pytest.raises(error, match="raw`"):
        arriving(None, names)


class Invert(fg.Function):
    raw = True

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return fg.bits(~x, ctx.spec("x").shape[-1])

    @staticmethod
    def backward(ctx, grad):
        assert type(grad) is type(ctx.saved_tensors[0]) is torch.Tensor
        return -grad


class Regroup(fg.Function):
    """Stores bytes, and declares one gradient for each pair of the input's values."""

    raw = True

    @staticmethod
    def forward(ctx, x):
        return fg.wrap(x.view(torch.uint8).clone(), (ctx.spec("x").shape[0] // 2,))

    @staticmethod
    def backward(ctx, grad):
        return grad.repeat_interleave(2)


class Read(fg.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.weight = weight
        return x.sum().float()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.weight * torch.arange(ctx.spec("x").shape[0]), None


def test_storage_and_gradient_shape_change_along_a_chain_with_fan_out():
    x = fg.bits(random_words(2), requires_grad=True)
    inverted = Invert.apply(x)
    grouped = Regroup.apply(inverted)
    assert (grouped.shape, grouped.raw.shape, grouped.raw.dtype) == ((32,), (8,), torch.uint8)
    (Read.apply(grouped, 1.0) + Read.apply(grouped, 2.0) + inverted.sum()).backward()
    assert x.grad.tolist() == [-(3 * (i // 2) + 1) for i in range(64)]


def test_forward_allocates_no_floats():
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            if type(out) is torch.Tensor and not out.is_meta:
                sizes.append(out.nbytes)
            return out

    x = fg.bits(random_words(1000), requires_grad=True)
    with Watch():
        y = Regroup.apply(Invert.apply(x))
    assert y.requires_grad and max(sizes) == 4000


def test_a_gradient_shape_far_beyond_memory():
    class Same(fg.Function):
        @staticmethod
        def forward(ctx, x):
            return fg.wrap(x + 1, ctx.spec("x").shape)

    y = Same.apply(fg.wrap(torch.zeros(1), (2**20, 2**20), requires_grad=True))
    assert y.requires_grad and y.nbytes == 4


def test_an_unused_wrapped_output_gets_plain_zeros():
    class Both(fg.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2, fg.wrap(x.long(), (3, 4), dtype=torch.float64)

        @staticmethod
        def backward(ctx, grad, unused):
            assert type(unused) is torch.Tensor
            assert_close(unused, torch.zeros(3, 4, dtype=torch.float64))
            return grad * 2

    x = torch.ones(1, requires_grad=True)
    Both.apply(x)[0].backward()
    assert x.grad == 2


def test_an_opaque_result_refuses_torch_ops():
    y = Regroup.apply(fg.bits(random_words(2), requires_grad=True))
    with pytest.raises(RuntimeError, match=r"opaque.*fg\.Function"):
        y * 2


@pytest.mark.parametrize("write", [lambda x: x.raw.add_(1), lambda x: x.zero_()])
def test_a_write_to_saved_words_is_noticed(write):
    x = fg.bits(random_words(2), requires_grad=True)
    y = Invert.apply(x)
    with torch.no_grad():
        write(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_the_graph_keeps_no_activation_that_was_not_saved():
    middle = Invert.apply(fg.bits(random_words(2), requires_grad=True))
    y, words = Regroup.apply(middle), weakref.ref(middle.raw)
    del middle
    assert y.requires_grad and words() is None


def test_inside_a_checkpoint():
    x = fg.bits(random_words(2), requires_grad=True)
    checkpoint(lambda b: Invert.apply(Invert.apply(b)), x, use_reentrant=False).sum().backward()
    assert x.grad.tolist() == [1] * 64


def test_returning_float_storage_leaves_it_outside_the_graph():
    class Expose(fg.Function):
        @staticmethod
        def forward(ctx, x):
            return x

    x = fg.wrap(torch.ones(2), (7,), requires_grad=True)
    assert Expose.apply(x).requires_grad and not x.raw.requires_grad


def in_place(names, wrap=lambda words: words):
    class InvertInPlace(fg.Function):
        raw = names

        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x)
            return wrap(x.bitwise_not_() if names else x.neg_().add_(1))

        @staticmethod
        def backward(ctx, grad):
            return -grad

    return InvertInPlace.apply


@pytest.mark.parametrize("length", [64, 45])
@pytest.mark.parametrize("wrap", [lambda words: words, fg.bits])
def test_mark_dirty_on_raw_storage_changes_the_argument(length, wrap):
    source = fg.bits(random_words(3, 2), length, requires_grad=True)
    x = source.clone()
    assert in_place(True, wrap)(x) is x
    assert_close(x.unpack(), 1 - source.unpack())
    x.sum().backward()
    assert (source.grad == -1).all()


def test_a_write_to_unpacked_values_is_refused():
    x = fg.pack([1, 0])
    with pytest.raises(RuntimeError, match=r"wrote to a copy.*`raw`"):
        in_place(False)(x)
    assert x.tolist() == [1, 0]


@pytest.mark.parametrize("mark_words", [False, True])
def test_a_wrapped_output_can_be_marked_constant(mark_words):
    class WithMask(fg.Function):
        @staticmethod
        def forward(ctx, x):
            mask = fg.pack(x > 0)
            ctx.mark_non_differentiable(mask.raw if mark_words else mask)
            return x.relu(), mask

    y, mask = WithMask.apply(torch.tensor([1.0, -1.0], requires_grad=True))
    assert y.requires_grad and not mask.requires_grad and mask.tolist() == [1, 0]


def test_custom_fwd_casts_values_but_never_words():
    class Look(fg.Function):
        raw = ("words",)

        @staticmethod
        @torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.bfloat16)
        def forward(ctx, words, x, unpacked):
            return words.dtype, x.dtype, unpacked.dtype, torch.is_autocast_enabled("cpu")

    bits = fg.bits(torch.randn(2))
    with torch.autocast("cpu"):
        seen = Look.apply(bits, torch.ones(1), bits)
    assert seen == (torch.float32, torch.bfloat16, torch.bfloat16, False)


class ToLong(fg.Function):
    @staticmethod
    def forward(ctx, x):
        return x.long()

    @staticmethod
    def backward(ctx, grad):
        return grad


def test_an_integer_output_indexes_and_gets_a_gradient():
    x = torch.tensor([[1.0, 2, 3], [2, 4, 6], [10, 10, 10]], requires_grad=True)
    positions = torch.tensor([0.0, 1.0], requires_grad=True)
    x[ToLong.apply(positions)].sum().backward()
    assert positions.grad.tolist() == [6, 12]
    assert x.grad.tolist() == [[1, 1, 1], [1, 1, 1], [0, 0, 0]]


@pytest.mark.parametrize(
    ("dtype", "gradient_dtype"),
    [(torch.float16, torch.float32), (torch.float32, torch.float32), (torch.float64,) * 2],
)
def test_an_integer_output_becomes_ints(dtype, gradient_dtype):
    x = torch.tensor([3.7], dtype=dtype, requires_grad=True)
    y = ToLong.apply(x)
    assert (type(y), y.raw.dtype, y.dtype) == (fg.Ints, torch.int64, gradient_dtype)
    y.backward(torch.tensor([0.25]))
    assert y.raw.tolist() == [3] and x.grad == 0.25


@pytest.mark.parametrize("activation", [False, True])
def test_double_backward_through_raw_storage_raises(activation):
    class Copy(fg.Function):
        forward = staticmethod(lambda ctx, w: fg.wrap(w.clone(), (8, 16)))
        backward = staticmethod(lambda ctx, grad: grad)

    words, x = random_words(16), torch.randn(3, 16, requires_grad=True)
    weight = fg.wrap(words, (8, 16), requires_grad=True)
    loss = NibbleLinear.apply(x, Copy.apply(weight) if activation else weight).sum()
    (slope,) = torch.autograd.grad(loss, x, create_graph=True)
    assert_close(slope, dequantize(words).sum(0).expand(3, 16))
    with pytest.raises(RuntimeError, match="computes on raw storage"):
        torch.autograd.grad(loss + slope.square().sum(), weight, retain_graph=True)
    with pytest.raises(RuntimeError, match="computes on raw storage"):
        slope.square().sum().backward()


@pytest.mark.parametrize("trainable", [False, True])
def test_double_backward_beside_raw_storage_is_right(trainable):
    words, x = random_words(16), torch.randn(3, 16, requires_grad=True)

    def penalty_gradient(y):
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    y = NibbleLinear.apply(x, fg.wrap(words, (8, 16), requires_grad=trainable))
    assert_close(penalty_gradient(y), penalty_gradient(x @ dequantize(words).T))


def test_double_backward_through_unpacked_values_is_right():
    class Multiply(fg.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            return a * b

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[1], grad * ctx.saved_tensors[0]

    x, bits = torch.ones(2, requires_grad=True), fg.pack([1, 0]).requires_grad_()
    (slope,) = torch.autograd.grad(Multiply.apply(x, bits).sum(), x, create_graph=True)
    slope.backward(torch.tensor([3.0, 4.0]))
    assert bits.grad.tolist() == [3, 4]


@pytest.mark.parametrize("length", [40, 64])
def test_a_write_in_inference_mode_arrives_or_raises(length):
    class SetFirst(fg.Function):
        @staticmethod
        def forward(ctx, x):
            x[..., 0] = 1

    class SetFirstWord(SetFirst):
        raw = True

    with torch.inference_mode():
        b = fg.pack(torch.zeros(3, length))
        with pytest.raises(RuntimeError, match="cannot reach its storage"):
            SetFirst.apply(b)
        SetFirstWord.apply(b)
        SetFirstWord.apply(b[:, 5:9])
        assert b.sum(0).nonzero().flatten().tolist() == [0, 5]
