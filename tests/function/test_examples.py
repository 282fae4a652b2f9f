import os
import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *flags):
        monkeypatch.setattr(sys, "argv", [name, *flags])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def numbers(pattern, text):
    return [float(found.replace(",", "")) for found in re.findall(pattern, text)]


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
    assert "(12, 64) weight" in output and "restored exactly: True" in output
    assert min(numbers(r"loss (\S+)", output)) > 1 and max(numbers(r"-> (\S+)", output)) < 0.01
    assert "240 bytes stored" in output
