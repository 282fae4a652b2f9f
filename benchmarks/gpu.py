"""Time the CUDA back ends on a linear layer's work, against cuBLAS in bfloat16."""

import argparse
import os

import torch
from timing import race

from flexgrad import kernels

SIZES = [
    "1x4096x4096",
    "8x4096x4096",
    "16x4096x4096",
    "256x4096x4096",
    "255x4095x4097",
    "4096x4096x4096",
    "256x784x1024",
]
# Calls that are queued for each wait for the GPU.
BURST = 10


def linear_races(batch, inputs, outputs, dtype, device):
    """Yield (name, bfloat16 work, the same work on packed weights) for one linear layer."""
    x, grad, weight = (
        torch.randn(shape, dtype=torch.bfloat16, device=device)
        for shape in [(batch, inputs), (batch, outputs), (outputs, inputs)]
    )
    our_x, our_grad = x.to(dtype), grad.to(dtype)
    x_words, words = kernels.pack_signs(x), kernels.pack_signs(weight)
    yield (
        "forward",
        lambda: x @ weight.T,
        lambda: kernels.packed_matmul(kernels.pack_signs(our_x), words, inputs, -1, -1, dtype),
    )
    yield (
        "on floats",
        lambda: x @ weight.T,
        lambda: kernels.float_matmul(our_x, words, inputs, -1, True),
    )
    yield (
        "input grad",
        lambda: grad @ weight,
        lambda: kernels.float_matmul(our_grad, words, inputs, -1, False),
    )
    yield (
        "weight grad",
        lambda: grad.T @ x,
        lambda: kernels.float_matmul(our_grad.T, x_words, inputs, -1, False),
    )
    weight.grad = grad.T @ x
    weight_grad = weight.grad.to(dtype)
    moment = torch.zeros_like(weight, dtype=torch.int8)
    scales = torch.zeros(outputs, 1, device=device)
    yield (
        "Bop / Adam",
        torch.optim.Adam([weight], fused=True).step,
        lambda: kernels.bop_step_(words, inputs, moment, weight_grad, 1e-3, 1e-7, scales=scales),
    )


def burst(work, back_end, device):
    def run():
        os.environ["FLEXGRAD_CUDA"] = back_end
        for _ in range(BURST):
            work()
        torch.get_device_module(device).synchronize()

    return run


def report(sizes, dtype, seconds, device):
    for size in sizes:
        for name, stock, packed in linear_races(*map(int, size.split("x")), dtype, device):
            contenders = {"stock": burst(stock, "torch", device)}
            contenders |= {choice: burst(packed, choice, device) for choice in ("torch", "triton")}
            times = race(contenders, seconds)
            cells = (
                f"{key} {time / BURST * 1e6:9.1f} ({times['stock'] / time:5.2f}x)"
                for key, time in times.items()
            )
            print(f"{size:>15}  {name:<11}", *cells, sep="  ", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=SIZES, help="batch x inputs x outputs")
    parser.add_argument(
        "--dtype",
        choices=["bfloat16", "float16", "float32"],
        default="bfloat16",
        help="of flexgrad's floats; the stock side is always bfloat16",
    )
    parser.add_argument("--seconds", type=float, default=0.5, help="per comparison")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA GPU and a CUDA build of torch")
    print(f"{torch.cuda.get_device_name()}, {args.dtype}: µs (times faster than stock bfloat16)")
    report(args.sizes, getattr(torch, args.dtype), args.seconds, "cuda")


if __name__ == "__main__":
    main()
