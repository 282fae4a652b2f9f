import re

import pytest


@pytest.fixture
def run(run):
    return lambda *arguments: "\n".join(run(*arguments))


def test_grow_parameter(run):
    output = run("grow_parameter.py")
    before, after = map(float, re.search(r"loss: (\S+) -> (\S+)", output).groups())
    assert "shape: (3, 5)\nmomentum kept: True" in output and after < before / 2


def test_shrink_layer(run):
    output = run("shrink_layer.py")
    assert re.findall(r"weight \((\d), (\d)\)", output) == [
        tuple(s) for s in ("45", "35", "34", "72")
    ]
    assert float(output.split()[-1]) < 0.05


def test_gaussians(run, tmp_path):
    from PIL import Image

    output = run(
        "gaussians.py", "--size", 20, "--steps", 120, "--points", 200, "--out", tmp_path / "fit.png"
    )
    quality = [float(value) for value in re.findall(r"(\S+) dB", output)]
    assert quality[-1] > quality[0] + 5 and " 200 points" in output
    assert all(re.search(f"{verb} [1-9]", output) for verb in ("dropped", "cloned", "split"))
    assert Image.open(tmp_path / "fit.png").size == (40, 20)


def test_new_tokens_on_a_tiny_model(run, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    words = "end A ripe tomato is Fresh grass clear sky red green blue".split()  # noqa: SIM905
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "end"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="end").save_pretrained(tmp_path)
    config = GPT2Config(
        vocab_size=len(words),
        n_positions=8,
        n_embd=32,
        n_layer=1,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
    )
    GPT2LMHeadModel(config).save_pretrained(tmp_path)
    output = run("new_tokens.py", "--model", tmp_path, "--steps", 80, "--lr", 0.05)
    assert "15 tokens" in output
    assert len(re.findall(r"is <(?:red|green|blue)>", output)) == 3
