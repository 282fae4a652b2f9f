"""Extend a parameter in mid-training, while the last loss is still alive."""

import torch

import flexgrad as fg

torch.manual_seed(0)
x, y = torch.randn(32, 5), torch.randn(32, 3)
w = torch.nn.Parameter(torch.randn(2, 5))
sgd = torch.optim.SGD([w], lr=0.1, momentum=0.9)


def train(steps: int) -> torch.Tensor:
    for _ in range(steps):
        sgd.zero_grad()
        loss = (x @ w.T - y[:, : len(w)]).square().mean()
        loss.backward()
        sgd.step()
    return loss


loss = train(5)
momentum = sgd.state[w]["momentum_buffer"]

fg.grow(w, torch.randn(1, 5), optimizer=sgd)

print("shape:", tuple(w.shape))
print("momentum kept:", torch.equal(sgd.state[w]["momentum_buffer"][:2], momentum))
print(f"loss: {train(1).item():.3f} -> {train(100).item():.3f}")
