"""A whole training step of Sign + BinaryLinear + Bop, against nn.Linear with fused Adam."""

import argparse

import torch
from timing import race
from torch import nn

import flexgrad as fg


def stepper(model: nn.Module, optimizer: torch.optim.Optimizer, batch: int, size: int):
    x, upstream = torch.randn(batch, size, requires_grad=True), torch.randn(batch, size)

    def step() -> None:
        x.grad = None
        optimizer.zero_grad()
        model(x).backward(upstream)
        optimizer.step()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=4096)
    parser.add_argument("--batch", type=int, default=256)
    options = parser.parse_args()
    size, batch = options.size, options.batch
    dense = nn.Linear(size, size, bias=False)
    binary = nn.Sequential(fg.nn.Sign(), fg.nn.BinaryLinear(size, size))
    steps = {
        "float": stepper(dense, torch.optim.Adam(dense.parameters(), fused=True), batch, size),
        "binary": stepper(binary, fg.optim.Bop(binary.parameters()), batch, size),
    }
    print(f"{size} x {size}, batch {batch}, {fg.kernel_path()} kernels")
    for threads in (1, 2):
        torch.set_num_threads(threads)
        times = race(steps, seconds=6)
        print(
            f"{threads} thread(s): float {times['float'] * 1e3:.1f} ms, "
            f"binary {times['binary'] * 1e3:.1f} ms, {times['float'] / times['binary']:.2f}x"
        )


if __name__ == "__main__":
    main()
