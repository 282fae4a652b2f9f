import copy
import pickle

import pytest
import torch

import flexgrad as fg


class Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.shape = x.shape
        return x.raw.sum().float()

    @staticmethod
    def backward(ctx, grad):
        return grad.expand(ctx.shape)


def test_any_storage_gets_any_gradient_shape():
    raw = torch.arange(6).view(2, 3).t()
    w = fg.wrap(raw, (8, 16), dtype=torch.float64, requires_grad=True)
    assert w.raw is raw
    Total.apply(w).backward()
    assert torch.equal(w.grad, torch.ones(8, 16, dtype=torch.float64))
    assert torch.autograd.grad(Total.apply(w), w)[0].shape == (8, 16)


def test_it_is_copied_cast_and_saved_like_any_parameter():
    module = torch.nn.ParameterList([fg.wrap(torch.arange(4), 9)]).half()
    for other in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert (other[0].shape, other[0].dtype) == ((9,), torch.float16)
        other[0].raw.zero_()
        other.load_state_dict(module.state_dict())
        assert other[0].raw.tolist() == [0, 1, 2, 3]
    with pytest.raises(RuntimeError, match="storage of shape"):
        module.load_state_dict({"0": fg.wrap(torch.arange(5), 9)})


@pytest.mark.parametrize(
    "op",
    [torch.exp, torch.sum, lambda t: t[0], lambda t: t.T, lambda t: t.zero_(), lambda t: t + 1],
)
def test_torch_ops_are_refused(op):
    with pytest.raises(RuntimeError, match=r"opaque.*fg\.Function"):
        op(fg.wrap(torch.zeros(3), (4, 5)))


def test_bad_arguments():
    with pytest.raises(ValueError, match="negative"):
        fg.wrap(torch.zeros(3), (-1,))
    with pytest.raises(TypeError, match="`grad_shape`"):
        fg.wrap(torch.zeros(3), (1.5,))
    with pytest.raises(TypeError, match="`dtype`"):
        fg.wrap(torch.zeros(3), 4, dtype=torch.int32)
