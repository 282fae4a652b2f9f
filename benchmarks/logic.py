"""Logic on packed bits: bulk speed against bool tensors, and the fixed cost of one small op."""

import torch
from timing import race

import flexgrad as fg


class FloatAnd(torch.autograd.Function):
    """The stock way to give every bit a gradient: a float per bit."""

    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a * b

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        return grad * b, grad * a


def bulk(bits: int = 2**27) -> dict[str, float]:
    """Seconds for `a & b`."""
    a, b = (torch.randint(2, (bits,), dtype=torch.bool) for _ in range(2))
    packed_a, packed_b = fg.pack(a), fg.pack(b)
    return race({"bool": lambda: a & b, "packed": lambda: packed_a & packed_b})


def small() -> dict[str, float]:
    """Seconds for AND on 320 bits, forward and backward to both operands."""
    packed = [fg.bits(torch.randn(10), requires_grad=True) for _ in range(2)]
    floats = [bits.detach().unpack().requires_grad_() for bits in packed]
    upstream = torch.randn(320)
    return race(
        {
            "stock": lambda: FloatAnd.apply(*floats).backward(upstream),
            "packed": lambda: (packed[0] & packed[1]).backward(upstream),
        }
    )


if __name__ == "__main__":
    for threads in (1, 2):
        torch.set_num_threads(threads)
        big, tiny = bulk(), small()
        print(
            f"{threads} thread(s): 2**27 bits {big['bool'] / big['packed']:.1f}x as fast as bools; "
            f"320 bits {tiny['packed'] * 1e6:.0f} us, {tiny['packed'] / tiny['stock']:.2f}x the "
            "time of a stock Function"
        )
