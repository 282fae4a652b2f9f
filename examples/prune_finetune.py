"""Prune a pretrained image model in stages while it is fine-tuned, under one optimizer."""

import argparse

import demo_data
import torch
import torch.nn.functional as F
from transformers import AutoModelForImageClassification

import flexgrad as fg


def as_images(rows: torch.Tensor, size: int) -> torch.Tensor:
    return F.interpolate(rows.view(-1, 1, 8, 8), size, mode="bilinear").expand(-1, 3, -1, -1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="microsoft/resnet-18", help="a hub name or a folder")
    parser.add_argument("--size", type=int, default=32, help="the side of the images")
    parser.add_argument("--steps", type=int, default=30, help="training steps in each stage")
    parser.add_argument("--stages", type=int, default=3, help="how often to prune")
    parser.add_argument("--ratio", type=float, default=0.2, help="the share that a stage removes")
    options = parser.parse_args()

    torch.manual_seed(0)
    data = demo_data.digits()
    train_x, test_x = (as_images(x, options.size) for x in (data.train_x, data.test_x))
    model = AutoModelForImageClassification.from_pretrained(
        options.model, num_labels=data.classes, ignore_mismatched_sizes=True
    )
    adam = torch.optim.AdamW(model.parameters(), lr=5e-4, fused=True)
    steps = options.steps * (options.stages + 1)
    schedule = torch.optim.lr_scheduler.LinearLR(adam, 1.0, 0.0, steps)
    graph = fg.trace(model, train_x[:1])

    for stage in range(options.stages + 1):
        if stage:  # Taylor scores use the gradients of the last step.
            graph.prune(options.ratio, importance="taylor", round_to=8, optimizer=adam)
        model.train()
        for rows in torch.randint(len(train_x), (options.steps, 32)):
            adam.zero_grad()
            F.cross_entropy(model(train_x[rows]).logits, data.train_y[rows]).backward()
            adam.step()
            schedule.step()
        with torch.no_grad():
            accuracy = (model.eval()(test_x).logits.argmax(1) == data.test_y).float().mean()
        print(f"stage {stage}: {model.num_parameters():,} parameters, accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
