"""Rank every single-token replacement in a sentence with one backward pass.

The gradient of a one-hot input estimates, for each position and each token of the vocabulary,
how the model's verdict would change. The best estimates are then tried for real. The first run
downloads DistilBERT, fine-tuned for sentiment (270 MB).
"""

import argparse

import torch
import torch.nn.functional as F
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import flexgrad as fg

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", default="I would see this movie again.")
    parser.add_argument("--model", default=MODEL, help="a two-class model: a hub name or a folder")
    parser.add_argument("--top", type=int, default=8)
    options = parser.parse_args()
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForSequenceClassification.from_pretrained(options.model)
    table = model.eval().requires_grad_(False).get_input_embeddings().weight
    ids = tokenizer(options.text, return_tensors="pt", truncation=True).input_ids[0]
    label = int(model(ids[None]).logits.argmax())

    def margin(one_hot: torch.Tensor) -> torch.Tensor:
        logits = model(inputs_embeds=one_hot @ table).logits
        return logits[:, label] - logits[:, 1 - label]

    tokens = fg.one_hot(ids, len(table), requires_grad=True)
    before = margin(tokens[None])
    before.backward()

    dense = F.one_hot(ids, len(table)).float().requires_grad_()
    margin(dense[None]).backward()
    torch.testing.assert_close(tokens.grad, dense.grad, rtol=1e-4, atol=1e-5)
    print(f"{model.config.id2label[label]}, by a margin of {before.item():.2f}")
    print(f"the gradient matches the dense one-hot's; {tokens.nbytes} bytes against {dense.nbytes}")

    # A replacement turns one entry of a row off and another on.
    estimates = tokens.grad - tokens.grad.gather(1, ids[:, None])
    special = torch.tensor(tokenizer.all_special_ids)
    estimates[:, special] = torch.inf
    estimates[torch.isin(ids, special)] = torch.inf
    best = estimates.flatten().topk(options.top, largest=False)
    places, replacements = torch.unravel_index(best.indices, estimates.shape)

    def changes(new_tokens: torch.Tensor) -> torch.Tensor:
        trials = ids.repeat(len(places), 1).scatter(1, places[:, None], new_tokens[:, None])
        return margin(fg.one_hot(trials, len(table))) - before.detach()

    actual = changes(replacements)
    print(f"{'replace':>12} {'with':>14} {'estimate':>9} {'actual':>7}")
    for place, new, estimate, change in zip(places, replacements, best.values, actual, strict=True):
        old, new = tokenizer.convert_ids_to_tokens([int(ids[place]), int(new)])
        print(f"{old:>12} {new:>14} {estimate:9.2f} {change:7.2f}")
    chance = changes(torch.randint_like(replacements, len(table)))
    print(f"mean change: {actual.mean():.2f} ranked, {chance.mean():.2f} for random tokens there")


if __name__ == "__main__":
    main()
