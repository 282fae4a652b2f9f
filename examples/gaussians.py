"""Fit a picture with 2-D Gaussians that are cloned, split and dropped while they train."""

import argparse
import math
from pathlib import Path

import numpy as np
import torch
from matplotlib import cbook
from PIL import Image
from torch import Tensor, nn

import flexgrad as fg

RATES = {"centre": 0.01, "log_size": 0.05, "angle": 0.05, "colour": 0.02, "opacity": 0.05}


def render(points: nn.ParameterDict, size: int) -> Tensor:
    """Sum the Gaussians over a square from -1 to 1."""
    y, x = torch.cartesian_prod(*[torch.linspace(-1, 1, size)] * 2).T
    cos, sin = points["angle"].cos(), points["angle"].sin()
    axes = (
        torch.stack([cos, sin, -sin, cos], 1).view(-1, 2, 2) / points["log_size"].exp()[..., None]
    )
    maps = torch.cat([axes, -axes @ points["centre"][..., None]], 2)
    # The squared distance is a quadratic in (x, y, 1), so one product gives every pair.
    pixels = torch.stack([x, y, torch.ones_like(x)], 1)
    distance = (pixels[:, :, None] * pixels[:, None]).flatten(1) @ (maps.mT @ maps / -2).flatten(
        1
    ).T
    paint = points["colour"] * points["opacity"].sigmoid()[:, None]
    return (distance.clamp(min=-20).exp() @ paint).view(size, size, 3)


@torch.no_grad()
def densify(points: nn.ParameterDict, optimizers: dict, pull: Tensor, limit: int) -> str:
    """Drop the faintest points. Of those pulled hardest, clone the small and split the large."""
    strength = points["colour"].abs().amax(1) * points["opacity"].sigmoid()
    faint = strength < strength.quantile(0.03)
    fg.shrink(points, faint, optimizer=optimizers, also=pull)

    count = len(pull)
    busy = pull.topk(max(min(count // 2, limit - count), 0)).indices
    large = points["log_size"][busy].amax(1) > math.log(0.08)
    points["opacity"][busy[~large]] -= math.log(2)
    points["log_size"][busy[large]] -= math.log(1.4)
    fg.reindex(points, torch.cat([torch.arange(count), busy]), optimizer=optimizers, also=pull)

    # Both halves of a split move apart, and both train as new points.
    halves = torch.cat([busy[large], count + large.nonzero().flatten()])
    offset = 0.5 * torch.randn(len(halves) // 2, 2) * points["log_size"][busy[large]].exp()
    points["centre"][halves] += torch.cat([offset, -offset])
    fg.reset_state(points, halves, optimizer=optimizers)
    pull.zero_()
    return f"dropped {int(faint.sum())}, cloned {int((~large).sum())}, split {int(large.sum())}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", type=Path, help="default: Matplotlib's photo of Grace Hopper")
    parser.add_argument("--out", type=Path, default=Path("gaussians.png"))
    parser.add_argument("--size", type=int, default=64, help="pixels along each side")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--points", type=int, default=500, help="the most points to use")
    options = parser.parse_args()

    torch.manual_seed(0)
    path = options.image or cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
    picture = Image.open(path).convert("RGB").resize((options.size, options.size))
    target = torch.from_numpy(np.array(picture)) / 255
    points = nn.ParameterDict(
        {
            "centre": torch.rand(40, 2) * 2 - 1,
            "log_size": torch.full((40, 2), math.log(0.2)),
            "angle": torch.rand(40) * math.pi,
            "colour": torch.rand(40, 3) / 2,
            "opacity": torch.zeros(40),
        }
    )
    optimizers = {name: torch.optim.Adam([points[name]], lr=lr) for name, lr in RATES.items()}
    schedulers = [
        torch.optim.lr_scheduler.CosineAnnealingLR(o, options.steps) for o in optimizers.values()
    ]
    pull = torch.zeros(40)  # Each point's summed position gradient.

    for step in range(1, options.steps + 1):
        points.zero_grad()
        loss = (render(points, options.size) - target).square().mean()
        loss.backward()
        pull += points["centre"].grad.norm(dim=1)
        for optimizer, scheduler in zip(optimizers.values(), schedulers, strict=True):
            optimizer.step()
            scheduler.step()
        if step % max(options.steps // 12, 1) == 0 or step == options.steps:
            report = f"step {step:4}: {len(pull):4} points, {-10 * loss.log10().item():.1f} dB"
            if step < 0.7 * options.steps:
                report += "; " + densify(points, optimizers, pull, options.points)
            print(report)

    pair = torch.cat([target, render(points, options.size).detach().clamp(0, 1)], 1)
    Image.fromarray((pair * 255).round().byte().numpy()).save(options.out)
    print(f"Saved the picture and its fit to {options.out}")


if __name__ == "__main__":
    main()
