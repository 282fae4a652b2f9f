"""Peak resident memory while training 16 square layers at batch 64, above that with tiny layers."""

import subprocess
import sys
from pathlib import Path

import linear
import torch
from torch import nn


def train(name: str, size: int, layers: int) -> None:
    model = nn.Sequential(*(linear.LAYERS[name](size) for _ in range(layers)))
    optimizer = linear.make_optimizer(name, model)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(64, size)).square().mean().backward()
        optimizer.step()


def measure(name: str, size: int = 2048, layers: int = 16) -> int:
    """Bytes, from two fresh processes."""
    large, tiny = (
        int(subprocess.check_output([sys.executable, __file__, name, str(n), str(layers)]))
        for n in (size, 8)
    )
    return large - tiny


if __name__ == "__main__":
    if len(sys.argv) == 4:
        train(sys.argv[1], *map(int, sys.argv[2:]))
        # Not `getrusage`, whose peak a child inherits from its parent.
        status = Path("/proc/self/status").read_text()
        print(int(status.split("VmHWM:")[1].split()[0]) * 1024)
    else:
        for contender in ("float32", "lean"):
            print(f"{contender}: {measure(contender) / 2**20:.0f} MiB")
