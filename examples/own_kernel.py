"""Train bits through your own C++ kernel, which takes 10 words and returns 320 gradients a row.

Two layers compute `x ^ ((x << shift) & key)`. The keys start at zero and learn a teacher's.
It needs a C++ compiler and ninja. The first run builds `own_kernel.cpp`.
"""

import argparse
import os
import sys
import timeit
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.cpp_extension import load

import flexgrad as fg

BITS = 320


class Mix(fg.Function):
    raw = ("x", "key")
    reduce = {"key": "sum"}  # the kernel returns the key's gradient for each row of the batch

    @staticmethod
    def forward(ctx, x, key, shift):
        ctx.save_for_backward(x, key)
        ctx.shift = shift
        return fg.bits(torch.ops.own_kernel.mix(x, key, shift))

    @staticmethod
    def backward(ctx, grad):
        x, key = ctx.saved_tensors
        grad_x, grad_key = torch.ops.own_kernel.mix_backward(grad.contiguous(), x, key, ctx.shift)
        return {"x": grad_x, "key": grad_key}


def mix_floats(x, key, shift):
    """The same layer with one float per bit."""
    gated = F.pad(x, (shift, -shift)) * key
    return x + gated - 2 * x * gated


def network(layer, x, keys):
    return layer(layer(x, keys[0], shift=1), keys[1], shift=7)


class FlipBits(torch.optim.Optimizer):
    """Flip each bit whose flip would lower the loss, with probability `rate`."""

    def __init__(self, params, rate):
        super().__init__(params, {"rate": rate})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                helps = p.grad * p.signs() > 0
                p ^= helps & (torch.rand(p.shape) < group["rate"])


def random_bits(*rows, density, requires_grad=False):
    words = fg.pack(torch.rand(*rows, BITS) < density).words(torch.float32)
    return fg.bits(words, requires_grad=requires_grad)


def train(batch, steps):
    # No input reaches a key's lowest bits, so they are cleared.
    teacher = [random_bits(density=0.5) << 7 for _ in range(2)]
    keys = [torch.nn.Parameter(fg.bits(torch.zeros(BITS // 32))) for _ in teacher]
    optimizer = FlipBits(keys, rate=0.5)
    for step in range(steps + 1):
        x = random_bits(batch, density=0.15)
        errors = (network(Mix.apply, x, keys) ^ network(Mix.apply, x, teacher)).sum()
        if step % 5 == 0 or step == steps:
            wrong = sum(int((key ^ true).sum()) for key, true in zip(keys, teacher, strict=True))
            print(f"step {step:>3}: {int(errors):>6} wrong output bits, {wrong:>3} wrong key bits")
        optimizer.zero_grad()
        errors.backward()
        optimizer.step()


def measure(layer, x, keys):
    """The bytes that autograd holds until backward, and the seconds for forward plus backward."""
    held = {}

    def note(tensor):
        held[tensor.data_ptr()] = tensor.nbytes
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        upstream = torch.randn(network(layer, x, keys).shape)

    def step():
        torch.autograd.grad(network(layer, x, keys), [x, *keys], upstream)

    return sum(held.values()), min(timeit.repeat(step, number=1, repeat=20))


def compare(batch):
    x = random_bits(batch, density=0.5, requires_grad=True)
    keys = [random_bits(density=0.5, requires_grad=True) for _ in range(2)]
    fg.gradcheck(
        lambda *inputs: network(Mix.apply, *inputs),
        lambda *inputs: network(mix_floats, *inputs),
        (x, keys),
    )
    print(f"gradcheck passed: words {tuple(x.raw.shape)}, gradient {tuple(x.shape)}")
    floats = [t.detach().unpack().requires_grad_() for t in (x, *keys)]
    print(f"{'':<14}{'held for backward':>20}{'forward + backward':>22}")
    for name, (held, seconds) in {
        "packed": measure(Mix.apply, x, keys),
        "float per bit": measure(mix_floats, floats[0], floats[1:]),
    }.items():
        print(f"{name:<14}{held:>18,} B{seconds * 1e3:>19.2f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    # torch looks for ninja on PATH, which lacks this environment unless it is activated.
    os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)
    source = Path(__file__).with_suffix(".cpp")
    load("own_kernel", [str(source)], extra_cflags=["-O3"], is_python_module=False)
    torch.manual_seed(0)
    train(args.batch, args.steps)
    compare(args.batch)


if __name__ == "__main__":
    main()
