"""Train a Llama with binary MLPs in the Hugging Face `Trainer`, save it packed, and resume."""

import os
import tempfile

import torch
from safetensors.torch import load_file
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

import flexgrad as fg

# The task is to count upwards, modulo the vocabulary.
ROWS = [torch.arange(start, start + 12) % 32 for start in range(32)]


def save_plain(module, state, *unused) -> None:
    plain = fg.to_plain(state)
    state.clear()
    state.update(plain)


def load_plain(module, state, *unused) -> None:
    packed = fg.from_plain(state)
    state.clear()
    state.update(packed)


class SecondOptimizer(TrainerCallback):
    """The Trainer has one optimizer, which the floats take. This steps and saves another."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer

    def on_optimizer_step(self, args, state, control, **unused) -> None:
        self.optimizer.step()

    def on_save(self, args, state, control, **unused) -> None:
        if args.should_save:
            path = f"{args.output_dir}/checkpoint-{state.global_step}/second_optimizer.pt"
            torch.save(self.optimizer.state_dict(), path)


def build() -> LlamaForCausalLM:
    config = LlamaConfig(
        vocab_size=32,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        tie_word_embeddings=True,
    )
    model = fg.nn.binarize(LlamaForCausalLM(config), skip=["lm_head", "*.self_attn"])
    # The Trainer writes and reads safetensors itself, so the model converts its own state dicts.
    model.register_state_dict_post_hook(save_plain)
    model.register_load_state_dict_pre_hook(load_plain)
    return model


def train(folder: str, resume: str | None = None) -> LlamaForCausalLM:
    model = build()
    packed, floats = fg.partition(model)
    bop = fg.optim.Bop(packed)
    if resume:
        bop.load_state_dict(torch.load(f"{resume}/second_optimizer.pt"))
    trainer = Trainer(
        model,
        TrainingArguments(folder, max_steps=40, save_steps=20, use_cpu=True, disable_tqdm=True),
        train_dataset=[{"input_ids": row, "labels": row} for row in ROWS],
        optimizers=(torch.optim.AdamW(floats, lr=3e-2), None),
        callbacks=[SecondOptimizer(bop)],
    )
    trainer.train(resume)
    trainer.save_model()
    return model


def main() -> None:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        whole = train(f"{folder}/whole")
        train(f"{folder}/resumed", resume=f"{folder}/whole/checkpoint-20")
        path, loaded = f"{folder}/resumed/model.safetensors", build().eval()
        loaded.load_state_dict(load_file(path), strict=False)  # The tied head is saved once.
        size, as_floats = os.path.getsize(path), 4 * sum(p.numel() for p in whole.parameters())
    same = all(map(torch.equal, whole.parameters(), loaded.parameters()))
    print(f"saved {size} bytes, of {as_floats} as floats")
    print("after 5, 6:", loaded(torch.tensor([[5, 6]])).logits[0, -1].argmax().item())
    print(f"resumed run equals the whole one: {same}")


if __name__ == "__main__":
    main()
