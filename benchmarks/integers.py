"""Index gradients against plain indexing, and one-hot look-ups against the dense product."""

import argparse

import torch
import torch.nn.functional as F
from timing import race

import flexgrad as fg


def look_ups(table: torch.Tensor, index: torch.Tensor):
    upstream = torch.randn(len(index), *table.shape[1:])

    def run() -> None:
        table.grad = index.grad = None
        table[index].backward(upstream)

    return run


def index_gradients(count: int) -> None:
    print(f"{count} look-ups, forward and backward (ms)")
    print(
        f"{'table':>16} {'plain':>7} {'both':>7} {'ratio':>6} {'index only':>11} {'same rows':>10}"
    )
    for shape in [(1_000,), (100_000,), (10_000_000,), (1_000, 16), (100_000, 16)]:
        table, index = torch.randn(shape), torch.randint(shape[0], (count,))
        trained = table.clone().requires_grad_()
        times = race(
            {
                "plain": look_ups(trained, index),
                "both": look_ups(trained, fg.ints(index, requires_grad=True)),
                # A table's own gradient is as large as the table, so these two leave it out.
                "index": look_ups(table, fg.ints(index, requires_grad=True)),
                # Reading only the first rows takes the cache's misses out as well.
                "near": look_ups(table, fg.ints(index % 1000, requires_grad=True)),
            },
            seconds=1.2,
        )
        plain, both, alone, near = (1e3 * time for time in times.values())
        paired = f"{plain:7.2f} {both:7.2f} {both / plain:5.2f}x"
        print(f"{shape!s:>16} {paired} {alone:11.2f} {near:10.2f}")


def one_hot(count: int, rows: int, width: int) -> None:
    table, ids = torch.randn(rows, width), torch.randint(rows, (count,))
    dense = F.one_hot(ids, rows).float()
    times = race(
        {
            "dense": lambda: dense @ table,
            "look-up": lambda: fg.one_hot(ids, rows, requires_grad=True) @ table,
        },
        seconds=0,
    )
    print(
        f"{count} ids in a {rows} x {width} table, forward: dense {1e3 * times['dense']:.0f} ms, "
        f"look-up {1e3 * times['look-up']:.2f} ms, {times['dense'] / times['look-up']:.0f}x"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--only", choices=["index", "one-hot"])
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    if options.only != "one-hot":
        index_gradients(100_000)
    if options.only != "index":
        one_hot(2048, 50_000, 768)


if __name__ == "__main__":
    main()
