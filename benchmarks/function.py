"""The overhead of fg.Function: forward plus backward of a tiny op, against a stock Function."""

import torch
from timing import race

import flexgrad as fg


def define(base, style):
    """The same function, `x * factor`, on either base class and in either style."""

    class WithCtx(base):
        @staticmethod
        def forward(ctx, x, factor):
            ctx.save_for_backward(x, factor)
            return x * factor

        @staticmethod
        def backward(ctx, grad):
            x, factor = ctx.saved_tensors
            return grad * factor, grad * x

    class WithSetup(WithCtx):
        @staticmethod
        def forward(x, factor):
            return x * factor

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)

    return WithCtx if style == "ctx" else WithSetup


def define_double(base):
    """The least that a function can do: one op each way, and nothing saved."""

    class Double(base):
        @staticmethod
        def forward(ctx, x):
            return x + x

        @staticmethod
        def backward(ctx, grad):
            return grad + grad

    return Double


class DoubleWrapped(fg.Function):
    @staticmethod
    def forward(ctx, x):
        return fg.wrap(x + x, (8,))

    @staticmethod
    def backward(ctx, grad):
        return grad + grad


class DoubleBits(DoubleWrapped):
    raw = True

    @staticmethod
    def forward(ctx, x):
        return fg.bits(x + x)


def chain(function, x, length=20):
    """Many calls in one backward pass, so that starting the engine hides none of the overhead."""

    def run():
        y = x
        for _ in range(length):
            y = function.apply(y)
        y.backward(torch.ones(8))

    return run


def step(function, *inputs):
    grad = torch.ones(function.apply(*inputs).shape)
    return lambda: function.apply(*inputs).backward(grad)


def main():
    torch.set_num_threads(1)
    x, factor = torch.randn(8, requires_grad=True), torch.randn(8, requires_grad=True)
    opaque = fg.wrap(torch.ones(2, dtype=torch.int32), (8,), requires_grad=True)
    bits = fg.bits(torch.ones(1, dtype=torch.uint8), requires_grad=True)

    class Unwrap(DoubleWrapped):
        @staticmethod
        def forward(ctx, x):
            return plain + plain

    plain, stock = torch.randn(8), step(define_double(torch.autograd.Function), x)
    cases = {"plain, one input": (step(define_double(fg.Function), x), stock, 1.5)}
    for style in ("ctx", "setup_context"):
        cases[f"plain, two saved inputs, {style}"] = (
            step(define(fg.Function, style), x, factor),
            step(define(torch.autograd.Function, style), x, factor),
            1.5,
        )
    cases["opaque in, plain out"] = (step(Unwrap, opaque), stock, 2.5)
    cases["opaque in, opaque out"] = (step(DoubleWrapped, opaque), stock, 2.5)
    cases["Bits in, Bits out"] = (step(DoubleBits, bits), stock, 2.5)
    stock_chain = chain(define_double(torch.autograd.Function), x)
    cases["chain of 20, plain"] = (chain(define_double(fg.Function), x), stock_chain, "")
    cases["chain of 20, Bits"] = (chain(DoubleBits, bits), stock_chain, "")

    print(f"{'case':<42}{'flexgrad':>10}{'stock':>10}{'ratio':>7}{'target':>8}")
    for name, (ours, theirs, target) in cases.items():
        times = race({"ours": ours, "stock": theirs}, seconds=1.0)
        a, b = times["ours"] * 1e6, times["stock"] * 1e6
        print(f"{name:<42}{a:>7.1f} µs{b:>7.1f} µs{a / b:>7.2f}{target:>8}")


if __name__ == "__main__":
    main()
