"""Sign + BinaryLinear + Bop against nn.Linear with fused Adam, and against other libraries."""

import argparse
import sys
from collections.abc import Callable, Iterable
from unittest.mock import MagicMock

import torch
from timing import race
from torch import nn

import flexgrad as fg


def brevitas_layer(kind: str, *sizes: int) -> nn.Module:
    import brevitas.nn
    from brevitas.quant import SignedBinaryActPerTensorConst, SignedBinaryWeightPerTensorConst

    return getattr(brevitas.nn, f"Quant{kind}")(
        *sizes,
        bias=False,
        weight_quant=SignedBinaryWeightPerTensorConst,
        input_quant=SignedBinaryActPerTensorConst,
    )


def bitorch_layer(kind: str, *sizes: int) -> nn.Module:
    # Its model zoo imports torchvision, which its layers never use.
    sys.modules.setdefault("bitorch.models.model_hub", MagicMock())
    import bitorch.layers

    return getattr(bitorch.layers, f"Q{kind}")(*sizes, bias=False)


def binary_layer(size: int) -> nn.Module:
    return nn.Sequential(fg.nn.Sign(), fg.nn.BinaryLinear(size, size))


LAYERS: dict[str, Callable[[int], nn.Module]] = {
    "float32": lambda size: nn.Linear(size, size, bias=False),
    "bfloat16": lambda size: nn.Linear(size, size, bias=False, dtype=torch.bfloat16),
    "Brevitas": lambda size: brevitas_layer("Linear", size, size),
    "bitorch": lambda size: bitorch_layer("Linear", size, size),
    "flexgrad": binary_layer,
    "lean": binary_layer,
}


def make_optimizer(name: str, model: nn.Module) -> torch.optim.Optimizer:
    if name == "lean":
        return fg.optim.Bop(model.parameters(), state_dtype=torch.int8, in_backward=True)
    if name == "flexgrad":
        return fg.optim.Bop(model.parameters())
    return torch.optim.Adam(model.parameters(), fused=True)


def passes(name: str, size: int, batch: int) -> dict[str, Callable[[], object]]:
    model = LAYERS[name](size)
    optimizer, weights = make_optimizer(name, model), list(model.parameters())
    x, upstream = torch.randn(2, batch, size, dtype=weights[0].dtype).unbind()
    x = x.clone().requires_grad_()
    kept = [model(x)]

    def backward() -> object:
        return torch.autograd.grad(kept[0], [x, *weights], upstream, retain_graph=True)

    def step() -> None:
        kept.clear()
        x.grad = None
        optimizer.zero_grad()
        model(x).backward(upstream)
        optimizer.step()

    return {"forward": lambda: model(x), "backward": backward, "step": step}


def measure(
    work: str, names: Iterable[str], size: int = 4096, batch: int = 256, seconds: float = 2
) -> dict[str, float]:
    """Seconds for one of "forward", "backward" and "step", by contender."""
    return race({name: passes(name, size, batch)[work] for name in names}, seconds)


def lean_bytes_per_weight(size: int = 4096) -> float:
    """What a layer and its optimizer hold after a step, gradients included."""
    model = binary_layer(size)
    optimizer = make_optimizer("lean", model)
    model(torch.randn(8, size)).sum().backward()
    optimizer.step()
    (weight,) = model.parameters()
    held = weight, weight.grad, *optimizer.state[weight].values()
    return sum(tensor.nbytes for tensor in held if torch.is_tensor(tensor)) / size**2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=4096)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--work", choices=["forward", "backward", "step"], default="step")
    parser.add_argument("--peers", nargs="*", choices=LAYERS, default=[])
    options = parser.parse_args()
    names = ["float32", *options.peers, "flexgrad", *["lean"] * (options.work == "step")]
    for threads in (1, 2):
        torch.set_num_threads(threads)
        times = measure(options.work, names, options.size, options.batch)
        cells = (f"{n} {t * 1e3:.2f} ms ({times['float32'] / t:.2f}x)" for n, t in times.items())
        print(f"{fg.kernel_path()}, {threads} thread(s):", ", ".join(cells))


if __name__ == "__main__":
    main()
