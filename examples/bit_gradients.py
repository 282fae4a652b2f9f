"""Ten words are 320 bits, and every bit has its own gradient."""

import torch

import flexgrad as fg

torch.manual_seed(0)
words = torch.randn(10)
b = fg.bits(words, requires_grad=True)
mask = fg.pack(torch.rand(320) < 0.5)

((b << 1) & mask).sum().backward()

print(f"stored:   {tuple(b.raw.shape)} {b.raw.dtype}, {b.nbytes} bytes")
print(f"gradient: {tuple(b.grad.shape)} {b.grad.dtype}")
# Bit i lands on position i + 1, so it matters exactly where the mask is set there.
print("mask[1:13]: ", mask[1:13].int().tolist())
print("b.grad[:12]:", b.grad[:12].int().tolist())
