"""Sign + BinaryConv2d against float32 nn.Conv2d: forward, and a whole step with its optimizer."""

import argparse
from collections.abc import Callable, Iterable
from typing import NamedTuple

import linear
import torch
import torch.nn.functional as F
from timing import race
from torch import nn

import flexgrad as fg


class Work(NamedTuple):
    inputs: int = 256
    outputs: int = 256
    size: int = 14
    batch: int = 32
    kernel: int = 3
    stride: int = 1
    groups: int = 1
    channels_last: bool = False
    latent: bool = False  # F.conv2d(fg.sign(x), fg.sign(w)) with Adam, not BinaryConv2d with Bop

    def __str__(self) -> str:
        extras = [f"stride {self.stride}"] * (self.stride > 1)
        extras += [f"{self.groups} groups"] * (self.groups > 1)
        extras += ["channels-last"] * self.channels_last + ["latent weights"] * self.latent
        sizes = f"{self.kernel}×{self.kernel}, {self.size}×{self.size}, batch {self.batch}"
        return ", ".join([f"{self.inputs}→{self.outputs}", sizes, *extras])


SUITES = {
    "main": [Work(), Work(channels_last=True), Work(latent=True)],
    "near": [Work(255, 257, 13, 33), Work(250, 250, 15, 31), Work(size=16), Work(batch=1)],
    "other": [Work(64, 64, 56, 8), Work(512, 512, 7), Work(128, 256, 28, stride=2)],
    "thin": [Work(32, 32, 28), Work(kernel=1), Work(groups=8), Work(groups=256)],
    "large": [Work(batch=320)],
}
PEERS = {"Brevitas": linear.brevitas_layer, "bitorch": linear.bitorch_layer}


class LatentConv2d(nn.Conv2d):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        options = self.stride, self.padding, self.dilation, self.groups
        return F.conv2d(x, fg.sign(self.weight), None, *options)


def build(work: Work, name: str) -> nn.Module:
    sizes = work.inputs, work.outputs, work.kernel, work.stride, work.kernel // 2
    if name in PEERS:
        return PEERS[name]("Conv2d", *sizes)
    if name == "flexgrad":
        kind = LatentConv2d if work.latent else fg.nn.BinaryConv2d
        return nn.Sequential(fg.nn.Sign(), kind(*sizes, groups=work.groups, bias=False))
    return nn.Conv2d(*sizes, groups=work.groups, bias=False, dtype=getattr(torch, name))


def passes(work: Work, name: str) -> dict[str, Callable[[], object]]:
    layout = torch.channels_last if work.channels_last else torch.contiguous_format
    model = build(work, name).to(memory_format=layout)
    optimizer = linear.make_optimizer("float32" if work.latent else name, model)
    dtype = next(model.parameters()).dtype
    x = torch.randn(work.batch, work.inputs, work.size, work.size, dtype=dtype)
    x = x.contiguous(memory_format=layout).requires_grad_()
    upstream = torch.randn_like(model(x))

    def step() -> None:
        x.grad = None
        optimizer.zero_grad()
        model(x).backward(upstream)
        optimizer.step()

    return {"forward": lambda: model(x), "step": step}


def measure(
    works: Iterable[Work] = (Work(),), threads: Iterable[int] = (1, 2), seconds: float = 1.5
) -> list[dict]:
    """One row for each work, number of threads and pass, with both times in seconds."""
    rows, before = [], torch.get_num_threads()
    for work in works:
        floats, binary = passes(work, "float32"), passes(work, "flexgrad")
        for count in threads:
            torch.set_num_threads(count)
            for name in floats:
                times = race({"float": floats[name], "binary": binary[name]}, seconds)
                speedup = times["float"] / times["binary"]
                rows.append(
                    {"work": str(work), "threads": count, "pass": name, **times, "speedup": speedup}
                )
    torch.set_num_threads(before)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", nargs="+", choices=SUITES, default=["main"])
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--seconds", type=float, default=1.5, help="for each figure")
    options = parser.parse_args()
    print(f"{fg.kernel_path()} kernels")
    for work in (work for suite in options.suite for work in SUITES[suite]):
        print(work)
        for row in measure([work], options.threads, options.seconds):
            print(
                f"  {row['threads']} thread(s), {row['pass']:<8} "
                f"float {row['float'] * 1e3:7.2f} ms, "
                f"binary {row['binary'] * 1e3:6.2f} ms, {row['speedup']:5.2f}x"
            )


if __name__ == "__main__":
    main()
