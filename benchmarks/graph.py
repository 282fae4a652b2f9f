"""Time tracing plus pruning 30%, against torch-pruning and against depth.

Needs `pip install --no-deps torch-pruning==1.6.0`. The weights are random.
"""

import argparse
import copy
import gc
import statistics
import time

import torch
import transformers

import flexgrad as fg

RATIO = 0.3


def ours(model, example):
    fg.trace(model, example).prune(RATIO)


def peer(model, example):
    import torch_pruning as tp

    attentions = [m for m in model.modules() if hasattr(m, "num_attention_heads")]
    tp.pruner.BasePruner(
        model,
        example,
        importance=tp.importance.GroupMagnitudeImportance(p=2),
        pruning_ratio=RATIO,
        ignored_layers=[model.classifier],
        output_transform=lambda output: output.logits,
        num_heads={p: m.num_attention_heads for m in attentions for p in (m.query, m.key, m.value)},
        prune_head_dims=False,
        prune_num_heads=True,
        head_pruning_ratio=RATIO if attentions else 0,
    ).step()


def race(contenders, rounds):
    """Median seconds and parameters left. Each run needs its own model, copied off the clock."""
    times, left = {name: [] for name in contenders}, {}
    for _ in range(rounds + 1):
        for name, (prune, original, example) in contenders.items():
            model = copy.deepcopy(original)
            gc.collect()
            start = time.perf_counter()
            prune(model, example)
            times[name].append(time.perf_counter() - start)
            left[name] = sum(p.numel() for p in model.parameters())
    return {name: (statistics.median(times[name][1:]), left[name]) for name in contenders}


def bert(**sizes):
    return transformers.BertForSequenceClassification(transformers.BertConfig(**sizes)).eval()


def report(title, results):
    (ours, _), (other, _) = results.values()
    figures = ", ".join(f"{k} {t:.2f} s ({n / 1e6:.1f}M left)" for k, (t, n) in results.items())
    print(f"{title}: {figures}; ratio {ours / other:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["resnet", "bert", "depth"])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    tokens = torch.randint(1000, (1, 16))
    for case in args.cases:
        if case == "depth":
            small = {"hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 256}
            models = {f"{n} layers": bert(num_hidden_layers=n, **small) for n in (120, 12)}
            contenders = {name: (ours, model, tokens) for name, model in models.items()}
        else:
            if case == "resnet":
                config = transformers.ResNetConfig(num_labels=1000)
                model = transformers.ResNetForImageClassification(config).eval()
                example = torch.randn(1, 3, 224, 224)
            else:
                model, example = bert(), tokens
            contenders = {"flexgrad": (ours, model, example), "peer": (peer, model, example)}
        report(case, race(contenders, args.rounds))


if __name__ == "__main__":
    main()
