"""Delete a row and a column of a layer that other objects refer to, then replace its weights."""

import torch
from torch import nn

import flexgrad as fg

torch.manual_seed(0)
linear = nn.Linear(5, 4)
model, weight = nn.Sequential(linear), linear.weight
adam = torch.optim.Adam(model.parameters(), lr=0.05)


def train() -> None:
    x, losses = torch.randn(32, linear.in_features), []
    for _ in range(50):
        adam.zero_grad()
        loss = (model(x) - 1).square().mean()
        loss.backward()
        adam.step()
        losses.append(loss.item())
    print(f"{model[0]}, weight {tuple(weight.shape)}, loss {losses[0]:.3f} -> {losses[-1]:.3f}")


train()
fg.shrink(linear, [3], optimizer=adam)
train()
fg.shrink(linear, [0], "in", optimizer=adam)
train()
fg.replace(linear, torch.randn(7, 2), optimizer=adam)
train()
