"""Run the benchmarks beside their peers, and rewrite the table and the chart in the manual."""

import itertools
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import conv
import linear
import logic
import matplotlib.pyplot as plt
import peak_memory
import torch
import torch.nn.functional as F
from timing import race

import flexgrad as fg

ROOT = Path(__file__).parents[1]
THREADS = (1, 2)
PEERS = ("bfloat16", "Brevitas", "bitorch")
PRODUCTS = 256 * 4096**2


class Work(NamedTuple):
    name: str
    targets: tuple[float, float]  # with AVX2, and with AVX-512
    measure: Callable[[], dict[str, float]]


def dense(work: str, ours: str = "flexgrad", peers=PEERS, **sizes) -> dict[str, float]:
    times = linear.measure(work, ["float32", *peers, ours], **sizes)
    return times | {"flexgrad": times[ours]}


def convolution(work: str) -> dict[str, float]:
    names = "float32", *PEERS, "flexgrad"
    return race({name: conv.passes(conv.Work(), name)[work] for name in names})


def demo_step() -> dict[str, float]:
    sys.path.append(str(ROOT / "examples"))
    import demo

    x, y = torch.randn(demo.IDX.batch, 784), torch.randint(10, (demo.IDX.batch,))

    def stepper(kind: str) -> Callable[[], None]:
        model = demo.build(kind, 784, demo.IDX.width, 10)
        optimizers = demo.make_optimizers(kind, model, demo.IDX)

        def step() -> None:
            model.zero_grad()
            F.cross_entropy(model(x), y).backward()
            for optimizer in optimizers:
                optimizer.step()

        return step

    return race({"float32": stepper("float"), "flexgrad": stepper("binary")}, 3)


def against(peer: str, measure: Callable[[], dict[str, float]]) -> dict[str, float]:
    times = measure()
    return {"float32": times[peer], "flexgrad": times["packed"]}


WORKS = [
    Work("Linear forward", (10, 20), partial(dense, "forward")),
    Work("Linear forward, batch 1", (20, 20), partial(dense, "forward", batch=1)),
    Work("Linear backward", (4, 4), partial(dense, "backward")),
    Work("Linear step", (3, 3), partial(dense, "step", peers=())),
    Work("Linear step, lean", (5, 5), partial(dense, "step", "lean")),
    Work(
        "The same at 4097², batch 255",
        (5, 5),
        partial(dense, "step", "lean", (), size=4097, batch=255),
    ),
    Work("Convolution forward", (6, 12), partial(convolution, "forward")),
    Work("Convolution step", (2.5, 2.5), partial(convolution, "step")),
    Work("Fashion-MNIST network, step", (1.8, 1.8), demo_step),
    Work("AND of 2²⁷ bits", (6, 6), partial(against, "bool", logic.bulk)),
    Work("AND of 320 bits, with backward", (1 / 1.5,) * 2, partial(against, "stock", logic.small)),
]


def middle_runs(passes: int = 3) -> dict[str, list[dict[str, float]]]:
    """Of passes that lie minutes apart, each work's middle one for each number of threads."""
    runs = defaultdict(list)
    for _, work, threads in itertools.product(range(passes), WORKS, THREADS):
        torch.set_num_threads(threads)
        runs[work.name, threads].append(work.measure())
        print(f"{work.name}, threads: {threads}: {gain(runs[work.name, threads][-1]):.3g}×")
    return {
        work.name: [sorted(runs[work.name, threads], key=gain)[passes // 2] for threads in THREADS]
        for work in WORKS
    }


def gain(run: dict[str, float], name: str = "flexgrad") -> float:
    return run["float32"] / run[name]


def ratios(runs: list[dict[str, float]], name: str) -> str:
    if name not in runs[0]:
        return ""
    return " / ".join(f"{gain(run, name):.3g}" for run in runs)


def peak_rates() -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        source = ROOT / "benchmarks" / "peak.cpp"
        subprocess.check_call(["c++", "-O2", "-march=native", source, "-o", f"{folder}/peak"])
        return [float(rate) for rate in subprocess.check_output(f"{folder}/peak").split()]


def draw(results: dict[str, list[dict[str, float]]], targets: dict[str, float]) -> None:
    figure, axes = plt.subplots(figsize=(8, 4.6), layout="constrained")
    for place, threads in enumerate(THREADS):
        gains = [gain(runs[place]) for runs in results.values()]
        rows = [row + 0.38 * place - 0.19 for row in range(len(gains))]
        bars = axes.barh(
            rows, [gain - 1 for gain in gains], 0.36, left=1, label=f"threads: {threads}"
        )
        axes.bar_label(bars, [f"{gain:.3g}×" for gain in gains], padding=3, fontsize=7)
    axes.scatter(
        targets.values(), range(len(targets)), c="black", marker="|", s=260, label="target"
    )
    axes.set_yticks(range(len(results)), results)
    axes.set(xscale="log", xlabel="times as fast as stock PyTorch", xlim=(0.25, 100))
    axes.set_xticks([0.5, 1, 2, 5, 10, 20, 50], ["0.5", "1", "2", "5", "10", "20", "50"])
    axes.invert_yaxis()
    axes.legend(loc="center right")
    figure.savefig(ROOT / "docs" / "benchmarks.png", dpi=110)


def main() -> None:
    results = middle_runs()
    targets = {work.name: work.targets[fg.kernel_path() == "avx512"] for work in WORKS}
    lines = [
        f"| Work | flexgrad | Target | Time, ms | {' | '.join(PEERS)} |",
        "|---" * (4 + len(PEERS)) + "|",
    ]
    for work in WORKS:
        runs = results[work.name]
        missed = any(gain(run) < targets[work.name] for run in runs)
        cells = [
            *(work.name, f"**{ratios(runs, 'flexgrad')}**"),
            f"{targets[work.name]:.2g}" + ", missed" * missed,
            " / ".join(f"{run['flexgrad'] * 1e3:.3g}" for run in runs),
            *(ratios(runs, peer) for peer in PEERS),
        ]
        lines.append(f"| {' | '.join(cells)} |")
        print(lines[-1], flush=True)

    packed_peak, float_peak = peak_rates()
    forward, backward = (
        results[f"Linear {name}"][0]["flexgrad"] for name in ("forward", "backward")
    )
    stock, lean = (peak_memory.measure(name) / 2**20 for name in ("float32", "lean"))
    steps = results["Linear step, lean"]
    over_brevitas = " / ".join(f"{run['Brevitas'] / run['flexgrad']:.1f}×" for run in steps)
    batches = race({n: linear.passes("lean", 4096, n)["step"] for n in (256, 2560)})
    state = linear.lean_bytes_per_weight()
    deep = peak_memory.measure("lean", layers=160) / 2**20
    measures = [
        "",
        "| Measure | Result |",
        "|---|---|",
        f"| Bits × bits, share of the peak | {PRODUCTS / forward / packed_peak:.0%} |",
        f"| Floats × bits, share of the peak | {2 * PRODUCTS / backward / float_peak:.0%} |",
        f"| Peak memory, lean | {lean:.0f} MiB, {stock / lean:.1f}× below float32 (target: 8×) |",
        f"| Training state, lean | {state:.2f} bytes per weight (target: 1.2) |",
        f"| Lean step against Brevitas | {over_brevitas} (target: 10×) |",
        f"| Lean step at ten times the batch | {batches[2560] / batches[256]:.1f}× the time |",
        f"| Peak memory at ten times the layers | {deep / lean:.1f}× the memory |",
    ]
    print(*measures, sep="\n")
    page = ROOT / "docs" / "benchmarks.md"
    table = "\n".join(["<!-- make bench -->", *lines, *measures, "<!-- end -->"])
    page.write_text(
        re.sub("<!-- make bench -->.*<!-- end -->", table, page.read_text(), flags=re.S)
    )
    draw(results, targets)


if __name__ == "__main__":
    main()
