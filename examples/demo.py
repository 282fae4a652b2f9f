"""Train a binary classifier, one bit per weight and no float copy, beside its float twin.

The "grown" network starts at half the width, and is widened in place while it trains.
"""

import argparse
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import demo_data
import torch
import torch.nn.functional as F
from torch import nn
from tqdm import tqdm

import flexgrad as fg


class Recipe(NamedTuple):
    width: int
    epochs: int
    batch: int
    lr: float
    threshold: float


DIGITS = Recipe(width=1024, epochs=20, batch=64, lr=1e-2, threshold=1e-6)
IDX = Recipe(width=1024, epochs=4, batch=256, lr=1e-3, threshold=1e-7)


def build(kind: str, features: int, width: int, classes: int) -> nn.Sequential:
    linear, activation = (
        (nn.Linear, nn.ReLU) if kind == "float" else (fg.nn.BinaryLinear, fg.nn.Sign)
    )
    return nn.Sequential(
        *(linear(features, width, bias=False), nn.BatchNorm1d(width), activation()),
        *(linear(width, width, bias=False), nn.BatchNorm1d(width), activation()),
        *(linear(width, classes, bias=False), nn.BatchNorm1d(classes)),
    )


def make_optimizers(kind: str, model: nn.Module, recipe: Recipe) -> list[torch.optim.Optimizer]:
    packed, plain = fg.partition(model)
    if kind == "float":
        return [torch.optim.Adam(plain, lr=1e-3, fused=True)]
    norms = torch.optim.Adam(plain, lr=1e-2, fused=True)
    if kind == "frozen":
        for weight in packed:
            weight.requires_grad_(False)
        return [norms]
    # One byte of state per weight, updated in backward, so that no weight gradient is kept.
    lean = {"state_dtype": torch.int8, "in_backward": True}
    return [fg.optim.Bop(packed, recipe.lr, recipe.threshold, **lean), norms]


def training_bytes(model: nn.Module, optimizers: list, batch: torch.Tensor) -> int:
    """Parameters, their gradients, optimizer state, and what a batch saves for backward."""
    held = [*model.parameters(), *(p.grad for p in model.parameters() if p.grad is not None)]
    for optimizer in optimizers:
        held += [
            t for state in optimizer.state.values() for t in state.values() if torch.is_tensor(t)
        ]
    with torch.autograd.graph.saved_tensors_hooks(held.append, lambda nothing: nothing):
        model(batch)
    return sum({t.untyped_storage().data_ptr(): t.nbytes for t in held}.values())


def widen(model: nn.Sequential, example: torch.Tensor, count: int, optimizers: list) -> None:
    """Add units to both hidden layers, under the same optimizers and schedulers."""
    graph = fg.trace(model, example)
    with warnings.catch_warnings():
        # A binary weight cannot be zero, so the new units come in pairs that cancel.
        warnings.filterwarnings("ignore", ".*binary weights")
        for layer in (model[0], model[3]):
            graph.grow(layer, count, optimizer=optimizers)


def run(kind: str, data: demo_data.Data, recipe: Recipe, seed: int) -> str:
    """Train one network, and return its row of the table."""
    torch.manual_seed(seed)
    later = recipe.width // 2 if kind == "grown" else 0  # units that join in mid-training
    model = build(kind, data.train_x.shape[1], recipe.width - later, data.classes)
    optimizers = make_optimizers(kind, model, recipe)
    batches = max(len(data.train_x) // recipe.batch, 1)
    steps = recipe.epochs * batches
    schedulers = [torch.optim.lr_scheduler.LinearLR(o, 1.0, 0.0, steps) for o in optimizers]

    start = time.perf_counter()
    with tqdm(total=steps, desc=f"{kind:>6}", unit="step") as bar, fg.fallback("error"):
        for epoch in range(recipe.epochs):
            if later and epoch == recipe.epochs // 3:
                widen(model, data.train_x[:1], later, optimizers)
            for rows in torch.randperm(len(data.train_x)).split(recipe.batch)[:batches]:
                model.zero_grad()
                loss = F.cross_entropy(model(data.train_x[rows]), data.train_y[rows])
                loss.backward()
                for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
                    optimizer.step()
                    scheduler.step()
                bar.update()
            bar.set_postfix(loss=f"{loss.item():.3f}")
    seconds = time.perf_counter() - start

    with torch.inference_mode():
        accuracy = (model.eval()(data.test_x).argmax(1) == data.test_y).float().mean().item()
    weights = sum(p.nbytes for p in model.parameters() if p.dim() == 2)
    training = training_bytes(model.train(), optimizers, data.train_x[: recipe.batch])
    return f"{kind:<8}{accuracy:>10.2%}{seconds:>9.1f} s{weights:>15,}{training:>17,}"


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {text}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--idx", type=Path, metavar="FOLDER", help="train on IDX files, not digits")
    parser.add_argument("--width", type=positive, help="units in each hidden layer")
    parser.add_argument("--epochs", type=positive)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--control", action="store_true", help="also train with frozen weights")
    options = parser.parse_args()
    try:
        data = demo_data.idx_folder(options.idx) if options.idx else demo_data.digits()
    except (OSError, ValueError) as error:
        parser.error(str(error))
    recipe = IDX if options.idx else DIGITS
    recipe = recipe._replace(
        width=options.width or recipe.width, epochs=options.epochs or recipe.epochs
    )

    print(
        f"{data.train_x.shape[1]}-{recipe.width}-{recipe.width}-{data.classes} on "
        f"{len(data.train_x):,} rows, {len(data.test_x):,} held out; "
        f"{fg.kernel_path()} kernels, {torch.get_num_threads()} threads"
    )
    kinds = ["binary", "grown", "float", *(["frozen"] if options.control else [])]
    rows = [run(kind, data, recipe, options.seed) for kind in kinds]
    print(f"\n{'':<8}{'accuracy':>10}{'time':>11}{'weight bytes':>15}{'training bytes':>17}")
    print(*rows, sep="\n")


if __name__ == "__main__":
    main()
