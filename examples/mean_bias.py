"""Fit one bias through a custom function whose backward leaves the gradient unreduced.

With `reduce = {"bias": "mean"}`, the step does not grow with the number of samples, so one
learning rate serves any batch size. Stock PyTorch would silently sum, and this run would diverge.
"""

import argparse

import torch

import flexgrad as fg


class AddBias(fg.Function):
    reduce = {"bias": "mean"}

    @staticmethod
    def forward(ctx, x, bias):
        return x + bias

    @staticmethod
    def backward(ctx, grad):
        return {"x": grad, "bias": grad}


def fit(samples: int, steps: int, true_bias: float) -> float:
    x = torch.randn(samples)
    y = x + true_bias + 0.05 * torch.randn(samples)
    bias = torch.nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.SGD([bias], lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        (AddBias.apply(x, bias) - y).square().sum().backward()
        optimizer.step()
    return bias.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--bias", type=float, default=3.0, help="the value to recover")
    args = parser.parse_args()
    torch.manual_seed(0)
    for samples in (20, 1000, 50_000):
        print(f"{samples:>6} samples: bias {fit(samples, args.steps, args.bias):.3f}")


if __name__ == "__main__":
    main()
