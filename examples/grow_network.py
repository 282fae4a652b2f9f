"""Start a network small and grow it as it trains, and plot it against twins of fixed size."""

import argparse
from pathlib import Path

import demo_data
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn

import flexgrad as fg

SMALL, LARGE = 4, 64


def train(width: int, final_width: int, data: demo_data.Data, epochs: int) -> list[tuple]:
    """For each epoch: the work so far, in weights times rows; the held-out accuracy; the width."""
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Linear(data.train_x.shape[1], width), nn.BatchNorm1d(width), nn.ReLU()),
        *(nn.Linear(width, width), nn.BatchNorm1d(width), nn.ReLU()),
        nn.Linear(width, data.classes),
    )
    adam = torch.optim.Adam(model.parameters(), lr=3e-3)
    graph = fg.trace(model, data.train_x[:1])
    history, work = [], 0
    for epoch in range(1, epochs + 1):
        model.train()
        for rows in torch.randperm(len(data.train_x)).chunk(20):
            adam.zero_grad()
            F.cross_entropy(model(data.train_x[rows]), data.train_y[rows]).backward()
            adam.step()
        work += len(data.train_x) * sum(p.numel() for p in model.parameters())
        accuracy = (model.eval()(data.test_x).argmax(1) == data.test_y).float().mean().item()
        history.append((work, accuracy, width))
        if width < final_width and epoch % max(epochs // 6, 1) == 0:
            for layer in (model[0], model[3]):
                graph.grow(layer, width, optimizer=adam)
            width *= 2
    return history


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--out", type=Path, default=Path("grow_network.png"))
    options = parser.parse_args()
    if options.epochs < 1:
        parser.error("--epochs must be 1 or more")
    data = demo_data.digits()
    figure = Figure(figsize=(10, 4), layout="constrained")
    by_epoch, by_work = figure.subplots(1, 2, sharey=True)
    runs = {"small": (SMALL, SMALL), "large": (LARGE, LARGE), "growing": (SMALL, LARGE)}
    for name, widths in runs.items():
        work, accuracy, width = zip(*train(*widths, data, options.epochs), strict=True)
        print(f"{name:<8} width {width[-1]:>3}, accuracy {accuracy[-1]:.1%}, work {work[-1]:.1e}")
        by_epoch.plot(range(1, options.epochs + 1), accuracy, label=f"{name}: {width[-1]} units")
        by_work.semilogx(work, accuracy)
    by_epoch.set(xlabel="epoch", ylabel="held-out accuracy")
    by_work.set(xlabel="work (weights × rows)")
    by_epoch.legend()
    figure.savefig(options.out)
    print(f"Saved {options.out}")


if __name__ == "__main__":
    main()
