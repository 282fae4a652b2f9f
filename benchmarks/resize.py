"""Resizing against hand-written code: `python benchmarks/resize.py edits|steps|small|creep`."""

import argparse
import itertools
import resource
import statistics
import time
from functools import partial

import torch
from timing import race
from torch import nn, optim

import flexgrad as fg


def hugging_face_adafactor(params):
    from transformers.optimization import Adafactor

    return Adafactor(params)


PLAIN = {
    **{
        name: getattr(optim, name) for name in ("Adam", "AdamW", "Adamax", "NAdam", "RAdam", "ASGD")
    },
    "amsgrad": partial(optim.Adam, amsgrad=True),
    "NAdam-decay": partial(optim.NAdam, weight_decay=0.01),
    "Adagrad": partial(optim.Adagrad, lr_decay=0.01),
    "SGD": partial(optim.SGD, momentum=0.9, dampening=0.5),
}
FUSABLE = ("Adam", "AdamW", "amsgrad", "Adagrad", "SGD")
OPTIMIZERS = {
    **PLAIN,
    **{f"{name}-foreach": partial(make, foreach=True) for name, make in PLAIN.items()},
    **{f"{name}-fused": partial(PLAIN[name], fused=True) for name in FUSABLE},
    "SparseAdam": optim.SparseAdam,
    "Adafactor-hf": hugging_face_adafactor,
}


def set_gradient(weight, optimizer):
    """A sparse one is a batch of 100,000 rows, with repeats."""
    if isinstance(optimizer, optim.SparseAdam):
        rows = torch.randint(len(weight), (1, 100_000))
        values = torch.randn(100_000, weight.shape[1])
        weight.grad = torch.sparse_coo_tensor(rows, values, weight.shape, check_invariants=False)
    else:
        weight.grad = torch.randn_like(weight)


def trained(rows, width, make=optim.Adam):
    weight = nn.Parameter(torch.randn(rows, width))
    optimizer = make([weight])
    set_gradient(weight, optimizer)
    optimizer.step()
    return weight, optimizer


def edits(args):
    """Each contender adds a tenth to the rows, and then removes as many by a random mask."""
    for rows in args.rows or (1_000_000, 10_000_000):
        new = torch.randn(rows // 10, args.width)
        remove = torch.randperm(rows + len(new)) < len(new)
        weight, adam = trained(rows, args.width)
        weight.grad = None
        plain = [torch.randn(rows, args.width) for _ in range(3)]

        def cat(plain=plain, new=new):
            extras = new, torch.zeros_like(new), torch.zeros_like(new)
            plain[:] = [torch.cat(pair) for pair in zip(plain, extras, strict=True)]

        def mask(plain=plain, remove=remove):
            keep = ~remove
            plain[:] = [tensor[keep] for tensor in plain]

        calls = {
            "grow": partial(fg.grow, weight, new, optimizer=adam),
            "cat": cat,
            "shrink": partial(fg.shrink, weight, remove, optimizer=adam),
            "mask": mask,
        }
        times = {name: [] for name in calls}
        for _ in range(max(5, 30_000_000 // rows)):
            for name, call in calls.items():
                start = time.perf_counter()
                call()
                times[name].append(time.perf_counter() - start)
        for ours, theirs in (("grow", "cat"), ("shrink", "mask")):
            a, b = (1e3 * statistics.median(times[name][1:]) for name in (ours, theirs))
            print(
                f"{rows:>9} x {args.width}  {ours:6} {a:7.1f} ms  "
                f"{theirs:4} {b:7.1f} ms  {a / b:.2f}x"
            )


def with_young_quarter(rows, width, make, groups, scattered):
    weight, optimizer = trained(rows - rows // 4, width, make)
    for new in torch.randn(rows // 4, width).tensor_split(groups):
        fg.grow(weight, new, optimizer=optimizer)
        if "step" in optimizer.state[weight]:  # As good as a step, to start another age group.
            optimizer.state[weight]["step"] += 1
    if scattered:
        fg.reindex(weight, torch.randperm(rows), optimizer=optimizer)
    set_gradient(weight, optimizer)
    return optimizer


def steps(args):
    """A step's time over that of an optimizer that never saw an edit."""
    (rows,) = args.rows or (1_000_000,)
    for name in args.optimizers:
        make = OPTIMIZERS[name]
        weight, shrunk = trained(rows + 1, args.width, make)
        fg.shrink(weight, [0], optimizer=shrunk)
        contenders = {"stock": trained(rows, args.width, make)[1].step, "none young": shrunk.step}
        for groups, scattered in itertools.product((1, args.groups), (False, True)):
            label = f"{groups} {'scattered' if scattered else 'appended'}"
            contenders[label] = with_young_quarter(rows, args.width, make, groups, scattered).step
        times = race(contenders, args.seconds)
        stock = times.pop("stock")
        ratios = "  ".join(f"{label} {seconds / stock:.2f}x" for label, seconds in times.items())
        print(f"{name:19} {rows} x {args.width}  {1e3 * stock:6.2f} ms  {ratios}")


def small(args):
    """What young entries add to a step for each tiny parameter, alone and among 50 like it."""

    def stepper(make, count, young):
        weights = [nn.Parameter(torch.randn(16 - young, 8)) for _ in range(count)]
        optimizer = make(weights)
        for weight in weights:
            set_gradient(weight, optimizer)
        optimizer.step()
        fg.grow(weights, young, optimizer=optimizer)
        return optimizer.step

    for name in args.optimizers:
        for count in (1, 50):
            times = race({young: stepper(OPTIMIZERS[name], count, young) for young in (0, 4)}, 0.5)
            stock, added = (1e6 * seconds / count for seconds in (times[0], times[4] - times[0]))
            print(f"{name:12} {count:2} parameters  stock {stock:4.0f} us  added {added:4.0f} us")


def creep(args):
    """Drop and clone a hundredth of the rows before each of 1,000 steps."""
    (rows,) = args.rows or (100_000,)
    (weight, adam), (_, stock) = trained(rows, args.width), trained(rows, args.width)
    for count in range(1, 1001):
        index = torch.randperm(rows)
        index[: rows // 100] = index[-rows // 100 :]
        fg.reindex(weight, index, optimizer=adam)
        weight.grad.normal_()
        adam.step()
        if count % 250 == 0:
            times = race({"edited": adam.step, "stock": stock.step}, seconds=0.3)
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            ratio = times["edited"] / times["stock"]
            print(f"{count:5} edits  step {ratio:.2f}x  peak {peak:.0f} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["edits", "steps", "small", "creep"])
    parser.add_argument("--rows", type=int, nargs="+")
    parser.add_argument("--width", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2, help="for each race of steps")
    parser.add_argument("--groups", type=int, default=100)
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    args = parser.parse_args()
    {"edits": edits, "steps": steps, "small": small, "creep": creep}[args.part](args)
