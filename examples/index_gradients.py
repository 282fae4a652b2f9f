"""Cast to long, index with the result, and get a gradient for the index."""

import torch

import flexgrad as fg

x = torch.tensor([[1.0, 2, 3], [2, 4, 6], [10, 10, 10]], requires_grad=True)
position = torch.tensor([0.0, 1.0], requires_grad=True)

x[fg.cast(position, torch.long)].sum().backward()

# The rows sum to 6, 12 and 30: a step from row 0 gains 6, and one around row 1 gains (30 - 6) / 2.
print("position.grad:", position.grad.tolist())
print("x.grad:       ", x.grad.tolist())
