"""Train a small binary CNN, with real shortcuts and per-channel scales, on Fashion-MNIST."""

import argparse
import math
import time
from pathlib import Path

import demo_data
import torch
import torch.nn.functional as F
from demo import positive
from torch import nn
from tqdm import tqdm

import flexgrad as fg


class Block(nn.Module):
    """A convolution of signs, added to the real values that the signs were taken from."""

    def __init__(self, channels: int, binary: bool) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(channels)
        self.activation = fg.nn.Sign() if binary else nn.ReLU()
        conv = fg.nn.BinaryConv2d if binary else nn.Conv2d
        self.conv = conv(channels, channels, 3, padding=1, bias=False)
        # A sum of n random signs is about the root of n, and the scales start by undoing that.
        start = 0.5 / math.sqrt(9 * channels) if binary else 1.0
        self.log_scale = nn.Parameter(torch.full((channels, 1, 1), math.log(start)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.addcmul(self.conv(self.activation(self.norm(x))), self.log_scale.exp())


class Halve(nn.Module):
    """Half the height and width, and twice the channels, with no weights."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([F.avg_pool2d(x, 2), F.max_pool2d(x, 2)], 1)


def build(width: int, side: int, classes: int, binary: bool) -> nn.Module:
    model = nn.Sequential(
        nn.Conv2d(1, width, 4, stride=2, padding=1),
        *(Block(width, binary), Block(width, binary), Halve()),
        *(Block(2 * width, binary), Block(2 * width, binary)),
        *(nn.BatchNorm2d(2 * width), nn.AdaptiveAvgPool2d(min(side // 4, 2)), nn.Flatten()),
        nn.LazyLinear(classes),
    )
    model(torch.zeros(2, 1, side, side))
    return model.to(memory_format=torch.channels_last)


def run(kind: str, data: demo_data.Data, side: int, options: argparse.Namespace) -> str:
    """Train one network, and return its row of the table."""
    torch.manual_seed(options.seed)
    train_x, test_x = (x.view(-1, 1, side, side) for x in (data.train_x, data.test_x))
    model = build(options.width, side, data.classes, binary=kind != "float")
    packed, plain = fg.partition(model)
    optimizers = [torch.optim.Adam(plain, lr=3e-3, fused=True)]
    if kind == "binary":
        optimizers.append(fg.optim.Bop(packed, lr=options.lr, threshold=options.threshold))
    else:
        for weight in packed:
            weight.requires_grad_(False)
    batches = max(len(train_x) // options.batch, 1)
    steps = options.epochs * batches
    schedulers = [torch.optim.lr_scheduler.LinearLR(o, 1.0, 0.0, steps) for o in optimizers]

    start = time.perf_counter()
    with tqdm(total=steps, desc=f"{kind:>6}", unit="step") as bar, fg.fallback("error"):
        for _ in range(options.epochs):
            for rows in torch.randperm(len(train_x)).split(options.batch)[:batches]:
                model.zero_grad()
                F.cross_entropy(model(train_x[rows]), data.train_y[rows]).backward()
                for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
                    optimizer.step()
                    scheduler.step()
                bar.update()
        seconds = time.perf_counter() - start
        with torch.inference_mode():
            guesses = torch.cat([model.eval()(x).argmax(1) for x in test_x.split(options.batch)])
    accuracy = (guesses == data.test_y).float().mean().item()
    weights = sum(p.nbytes for p in model.parameters())
    return f"{kind:<8}{accuracy:>10.2%}{seconds:>9.1f} s{weights:>18,}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("idx", type=Path, metavar="FOLDER", help="holds the four IDX files")
    parser.add_argument("--width", type=positive, default=32, help="channels in the first blocks")
    parser.add_argument("--epochs", type=positive, default=1)
    parser.add_argument("--batch", type=positive, default=64)
    parser.add_argument("--lr", type=float, default=1e-2, help="Bop's")
    parser.add_argument("--threshold", type=float, default=1e-6, help="Bop's")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--kinds",
        nargs="+",
        choices=["binary", "float", "frozen"],
        default=["binary"],
        help="float is the ReLU twin, and frozen keeps its random signs",
    )
    options = parser.parse_args()
    try:
        data = demo_data.idx_folder(options.idx)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    side = math.isqrt(data.train_x.shape[1])
    if side < 4 or side * side != data.train_x.shape[1]:
        parser.error(f"The images in {options.idx} must be square, and at least 4 x 4.")

    print(
        f"{len(data.train_x):,} images of {side} x {side}, {len(data.test_x):,} held out; "
        f"{fg.kernel_path()} kernels, {torch.get_num_threads()} threads"
    )
    rows = [run(kind, data, side, options) for kind in options.kinds]
    print(f"\n{'':<8}{'accuracy':>10}{'time':>11}{'parameter bytes':>18}", *rows, sep="\n")


if __name__ == "__main__":
    main()
