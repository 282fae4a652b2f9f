import gzip
import struct

import numpy as np
import pytest


def write_idx(path, array, compress):
    data = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()
    if compress:
        path, data = path.with_name(f"{path.name}.gz"), gzip.compress(data)
    path.write_bytes(data)


@pytest.fixture
def idx_folder(tmp_path):
    """Three classes of noisy 6 x 6 images, each with its own bright row."""
    random = np.random.default_rng(0)
    for split, count in (("train", 2048), ("t10k", 200)):
        labels = random.integers(3, size=count, dtype=np.uint8)
        images = random.integers(100, size=(count, 6, 6), dtype=np.uint8)
        images[np.arange(count), labels] += 150
        write_idx(tmp_path / f"{split}-images-idx3-ubyte", images, compress=split == "train")
        write_idx(tmp_path / f"{split}-labels-idx1-ubyte", labels, compress=False)
    return tmp_path
