import os
import re

import pytest


def numbers(pattern, lines):
    return [float(found.replace(",", "")) for found in re.findall(pattern, "\n".join(lines))]


def test_one_learning_rate_fits_the_bias_at_every_batch_size(run):
    biases = numbers(r"bias (\S+)", run("mean_bias.py", "--bias", "-2"))
    assert biases == pytest.approx([-2] * 3, abs=0.05)


def test_the_cpp_kernel_passes_gradcheck_and_learns(run, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    monkeypatch.setenv("PATH", os.environ["PATH"])  # restored afterwards
    output = run("own_kernel.py", "--batch", "256")
    wrong = numbers(r"(\d+) wrong key bits", output)
    assert wrong[0] > 250 and wrong[-1] == 0
    assert "gradcheck passed: words (256, 10), gradient (256, 320)" in output
    packed, floats = numbers(r"([\d,]+) B", output)
    assert packed == 2 * (256 + 1) * 40 and floats > 32 * packed


def test_the_ternary_layer_trains_grows_and_is_restored(run):
    output = run("ternary.py")
    assert output[1].startswith("(12, 64) weight") and "restored exactly: True" in output
    assert min(numbers(r"loss (\S+)", output)) > 1 and max(numbers(r"-> (\S+)", output)) < 0.01
    assert output[-1].startswith("240 bytes stored")
