"""Words in awkward layouts, and their meaning by NumPy alone."""

import numpy as np
import torch

WORD_DTYPES = [torch.uint8, torch.bool, torch.int16, torch.int32, torch.float32, torch.int64]
LAYOUTS = ["contiguous", "offset", "spaced", "reversed"]
LENGTHS = [0, 1, 7, 8, 31, 32, 33, 63, 64, 65, 127, 255, 256, 257, 511, 513, 1030]

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def random_bits(*shape):
    return (torch.rand(shape) < 0.5).numpy()


def relayout(x, layout):
    """Return x's values with other strides."""
    if layout == "contiguous":
        return x.clone()
    if layout == "reversed":
        dims = list(range(x.dim()))[::-1]
        return x.permute(dims).clone(memory_format=torch.contiguous_format).permute(dims)
    step = 2 if layout == "spaced" else 1
    room = x.new_zeros([step * size + 3 for size in x.shape])
    return room[tuple(slice(1, 1 + step * size, step) for size in x.shape)].copy_(x)


def make_words(bits, dtype=None, layout=None):
    """Pack bits with garbage in the padding, by default in a random dtype and layout."""
    dtype = dtype or WORD_DTYPES[torch.randint(len(WORD_DTYPES), ())]
    layout = layout or LAYOUTS[torch.randint(len(LAYOUTS), ())]
    length, unit = bits.shape[-1], 8 * dtype.itemsize
    width = -(-length // unit) + int(torch.randint(2, ()))
    padded = random_bits(*bits.shape[:-1], width * unit)
    padded[..., :length] = bits
    words = torch.empty((*bits.shape[:-1], width), dtype=_INTEGERS[dtype.itemsize])
    packed = np.packbits(padded, axis=-1, bitorder="little")
    words.numpy().reshape(-1).view(np.uint8)[:] = packed.reshape(-1)
    return relayout(words, layout).view(dtype)


def all_bits(words):
    """Return every bit of the words, padding included."""
    flat = words.view(_INTEGERS[words.itemsize]).numpy().flatten().view(np.uint8)
    bits = np.unpackbits(flat, bitorder="little").astype(bool)
    return bits.reshape(*words.shape[:-1], words.shape[-1] * words.itemsize * 8)


def assert_new_words(words, bits):
    length = bits.shape[-1]
    assert words.dtype == torch.int32 and words.is_contiguous()
    assert words.shape == (*bits.shape[:-1], -(-length // 32))
    found = all_bits(words)
    np.testing.assert_array_equal(found[..., :length], bits)
    assert not found[..., length:].any()


def values(bits, off):
    return np.where(bits, 1.0, float(off))
