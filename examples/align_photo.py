"""Learn the integer offset that aligns two crops of a photo, and plot the path that it took.

An index's gradient only sees its neighbours, so the photo is blurred at first and sharpened as
the offset closes in. With `--no-blur`, some offsets are never found.
"""

import argparse

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from sklearn.datasets import load_sample_image
from torch import Tensor, nn

import flexgrad as fg

SIZE = 160
CORNER = (130, 240)  # of the crop that stays still


def crop(photo: Tensor, offset: Tensor) -> Tensor:
    top, left = offset + torch.tensor(CORNER)
    return photo.narrow(0, top, SIZE).narrow(1, left, SIZE)


def blurred(photo: Tensor, radius: int) -> Tensor:
    planes, width = photo.permute(2, 0, 1), 2 * radius + 1
    for window, padding in (((width, 1), (radius, 0)), ((1, width), (0, radius))):
        planes = F.avg_pool2d(planes, window, 1, padding, count_include_pad=False)
    return planes.permute(1, 2, 0).contiguous()


def align(photo: Tensor, truth: Tensor, blur: bool, steps: int) -> list[list[int]]:
    offset = nn.Parameter(fg.ints([0, 0]))
    optimizer = fg.optim.Latent(
        [offset], lambda shadows: torch.optim.Adam(shadows, betas=(0.5, 0.9))
    )
    lowest = -torch.tensor(CORNER)
    highest = torch.tensor(photo.shape[:2]) - SIZE + lowest
    path = [offset.tolist()]
    for reach in (24, 8, 2, 0):
        radius = reach if blur else 0
        smooth = blurred(photo, radius)
        target = crop(smooth, truth)
        optimizer.param_groups[0]["lr"] = 0.3 + reach / 8
        for _ in range(steps):
            optimizer.zero_grad()
            loss = F.mse_loss(crop(smooth, offset), target)
            loss.backward()
            optimizer.step()
            with torch.no_grad():
                offset.clamp_(lowest, highest)  # keeps the crop inside the photo
            path.append(offset.tolist())
        print(f"blur radius {radius:2}: offset {offset.tolist()}, loss {loss.item():.5f}")
    return path


def plot(photo: Tensor, truth: Tensor, path: list[list[int]], file: str) -> None:
    figure = Figure(figsize=(12, 3.4), layout="constrained")
    *panels, trail = figure.subplots(1, 4)
    offsets = {"start": torch.tensor(path[0]), "learned": torch.tensor(path[-1]), "target": truth}
    for panel, (title, offset) in zip(panels, offsets.items(), strict=True):
        panel.imshow(crop(photo, offset))
        panel.set(title=f"{title} {offset.tolist()}", xticks=[], yticks=[])
    rows, columns = zip(*path, strict=True)
    trail.plot(columns, rows, ".-", label="path")
    trail.plot(truth[1], truth[0], "r+", markersize=14, label="true offset")
    trail.set(title="offset, step by step", xlabel="columns", ylabel="rows")
    trail.invert_yaxis()
    trail.legend()
    figure.savefig(file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photo", choices=["china", "flower"], default="china")
    parser.add_argument("--offset", type=int, nargs=2, default=[23, -31], metavar=("ROWS", "COLS"))
    parser.add_argument("--steps", type=int, default=25, help="in each of four stages")
    parser.add_argument("--no-blur", action="store_true")
    parser.add_argument("--plot", default="align_photo.png")
    options = parser.parse_args()
    photo = torch.tensor(load_sample_image(f"{options.photo}.jpg")) / 255
    truth = torch.tensor(options.offset)
    corner = truth + torch.tensor(CORNER)
    if (corner < 0).any() or (corner + SIZE > torch.tensor(photo.shape[:2])).any():
        parser.error(f"--offset {options.offset} moves the crop out of the photo")
    path = align(photo, truth, not options.no_blur, options.steps)
    plot(photo, truth, path, options.plot)
    print(f"learned {path[-1]}, true {options.offset}; the plot is in {options.plot}")


if __name__ == "__main__":
    main()
