"""Add tokens to a pretrained language model in mid-training, under the same optimizer."""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import flexgrad as fg

FACTS = {"<red>": "A ripe tomato is", "<green>": "Fresh grass is", "<blue>": "A clear sky is"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--steps", type=int, default=20, help="steps with the new tokens")
    parser.add_argument("--lr", type=float, default=1e-2, help="learning rate of the embedding")
    options = parser.parse_args()

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    body = [p for p in model.parameters() if p is not embedding.weight]
    adam = torch.optim.AdamW(
        [{"params": [embedding.weight], "lr": options.lr}, {"params": body, "lr": 1e-4}], fused=True
    )

    def train(texts: list[str], steps: int) -> None:
        batch = tokenizer(texts, return_tensors="pt", padding=True)
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        for _ in range(steps):
            adam.zero_grad()
            loss = model(batch.input_ids, attention_mask=batch.attention_mask, labels=labels).loss
            loss.backward()
            adam.step()
        print(f"{embedding.num_embeddings:,} tokens, {steps} steps, loss {loss.item():.3f}")

    train([f"{prompt} {token.strip('<>')}" for token, prompt in FACTS.items()], steps=3)

    # The two layers may share one weight. New rows start near the mean, as unlikely tokens.
    tokenizer.add_tokens(list(FACTS))
    count = max(len(tokenizer) - embedding.num_embeddings, 0)
    rows = embedding.weight.mean(0) + 0.01 * torch.randn(count, embedding.embedding_dim)
    fg.grow([embedding, head], rows, optimizer=adam)
    model.config.vocab_size = embedding.num_embeddings

    train([prompt + token for token, prompt in FACTS.items()], options.steps)
    for prompt in FACTS.values():
        logits = model(tokenizer(prompt, return_tensors="pt").input_ids).logits
        print(prompt, tokenizer.decode(logits[0, -1].argmax()))


if __name__ == "__main__":
    main()
