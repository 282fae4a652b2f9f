"""Time the kernels of a linear layer against float32 PyTorch."""

import argparse

import torch
from timing import race

from flexgrad import kernels

SIZES = [
    "256x4096x4096",
    "255x4095x4097",
    "1x4096x4096",
    "8x4096x4096",
    "256x784x1024",
    "256x1024x1024",
    "256x1024x10",
]


def linear_races(batch, inputs, outputs):
    """Yield (name, float32 work, the same work on packed weights) for one linear layer."""
    x, grad = torch.randn(batch, inputs), torch.randn(batch, outputs)
    weight = torch.randn(outputs, inputs)
    x_words, words = kernels.pack_signs(x), kernels.pack_signs(weight)

    def input_grad():
        return kernels.float_matmul(grad, words, inputs, -1, False)

    def weight_grad():
        return kernels.float_matmul(grad.T, x_words, inputs, -1, False)

    yield (
        "forward",
        lambda: x @ weight.T,
        lambda: kernels.packed_matmul(kernels.pack_signs(x), words, inputs, -1, -1, torch.float32),
    )
    yield (
        "on floats",
        lambda: x @ weight.T,
        lambda: kernels.float_matmul(x, words, inputs, -1, True),
    )
    yield "backward", lambda: (grad @ weight, grad.T @ x), lambda: (input_grad(), weight_grad())

    adam = torch.optim.Adam([weight], fused=True)
    moment, scales = torch.zeros(outputs, inputs, dtype=torch.int8), torch.zeros(outputs, 1)

    def adam_update():
        weight.grad = grad.T @ x
        adam.step()

    def bop_update():
        kernels.bop_fused_step_(
            words, inputs, moment, grad.T, x_words, -1, 1e-3, 1e-7, scales=scales
        )

    yield "update", adam_update, bop_update


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=SIZES, help="batch x inputs x outputs")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=0.5, help="per comparison")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    print(f"{kernels.kernel_path()}, {args.threads} threads: ms (times faster than float32)")
    for size in args.sizes:
        cells = []
        for name, stock, packed in linear_races(*map(int, size.split("x"))):
            times = race({"stock": stock, "packed": packed}, args.seconds)
            ratio = times["stock"] / times["packed"]
            cells.append(f"{name} {times['packed'] * 1e3:6.3f} ({ratio:4.1f}x)")
        print(f"{size:>14}  " + "  ".join(cells), flush=True)


if __name__ == "__main__":
    main()
