"""A storage type of your own: weights of -1, 0 or +1 in two bits each, with a scale per row.

`unpack` and `pack` are all that it takes to compute, train with `Latent`, save and resize.
"""

import argparse
import io

import torch
import torch.nn.functional as F
from torch import nn

import flexgrad as fg


class Ternary(fg.extend.FlexTensor):
    stored = ("codes", "scale")  # uint8 (..., ceil(n / 4)) and float32 (..., 1)

    def unpack(self):
        shifts = torch.arange(0, 8, 2, dtype=torch.uint8, device=self.device)
        codes = ((self.codes.unsqueeze(-1) >> shifts) & 3).flatten(-2)[..., : self.shape[-1]]
        return (codes.float() - 1) * self.scale

    @classmethod
    def pack(cls, values):
        sizes = values.abs().float()
        kept = sizes > 0.7 * sizes.mean(-1, keepdim=True)
        # The scale is the mean of what is kept, so packing ternary values changes nothing.
        scale = (sizes * kept).sum(-1, keepdim=True) / kept.sum(-1, keepdim=True).clamp(min=1)
        codes = F.pad(values.sign() * kept + 1, (0, -values.shape[-1] % 4)).to(torch.uint8)
        shifts = torch.arange(0, 8, 2, dtype=torch.uint8, device=values.device)
        codes = (codes.unflatten(-1, (-1, 4)) << shifts).sum(-1, dtype=torch.uint8)
        return cls(codes, scale, shape=values.shape)


def ternary_linear(inputs, outputs):
    layer = nn.Linear(inputs, outputs, bias=False)
    layer.weight = nn.Parameter(Ternary.pack(layer.weight.detach()))
    return layer


def train(layer, optimizer, teacher, steps):
    losses = []
    for _ in range(steps):
        x = torch.randn(128, layer.in_features)
        loss = F.mse_loss(layer(x), F.linear(x, teacher))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"{tuple(layer.weight.shape)} weight: loss {losses[0]:.4f} -> {losses[-1]:.4f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps
    torch.manual_seed(0)
    teacher = torch.randint(-1, 2, (12, 64)) * torch.linspace(0.1, 0.3, 12).unsqueeze(1)

    layer = ternary_linear(64, 8)
    optimizer = fg.optim.Latent(layer.parameters(), lambda p: torch.optim.Adam(p, lr=5e-3))
    train(layer, optimizer, teacher[:8], steps)
    fg.grow(layer, 4, optimizer=optimizer)
    train(layer, optimizer, teacher, steps)

    file = io.BytesIO()
    torch.save(layer.state_dict(), file)
    file.seek(0)
    restored = ternary_linear(64, 8)
    fg.load_state_dict(restored, torch.load(file))
    print(f"restored exactly: {torch.equal(restored.weight, layer.weight)}")
    print(f"{restored.weight.nbytes} bytes stored, against {teacher.nbytes} as floats")


if __name__ == "__main__":
    main()
