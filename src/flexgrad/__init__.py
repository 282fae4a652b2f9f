"""PyTorch tensors whose storage, gradient and shape are independent."""
