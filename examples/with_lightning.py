"""Widen a binary network from a Lightning callback, and resume from a checkpoint taken after it."""

import tempfile

import demo_data
import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import flexgrad as fg


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False  # Lightning's rule for more than one optimizer
        self.hidden, self.norm = fg.nn.BinaryLinear(64, 64), nn.BatchNorm1d(64)
        self.head = nn.Linear(64, 10)

    def forward(self, x):
        return self.head(fg.sign(self.norm(self.hidden(x))))

    def configure_optimizers(self):
        packed, plain = fg.partition(self)
        return fg.optim.Bop(packed, lr=1e-2, threshold=1e-6), torch.optim.Adam(plain, lr=1e-2)

    def training_step(self, batch):
        x, y = batch
        self.zero_grad()
        self.manual_backward(F.cross_entropy(self(x), y))
        for optimizer in self.optimizers():
            optimizer.step()

    def on_load_checkpoint(self, checkpoint) -> None:
        # This runs before Lightning's own load, which then finds the sizes that it expects.
        fg.load_state_dict(self, checkpoint["state_dict"])


class Widen(L.Callback):
    def on_train_epoch_start(self, trainer, model) -> None:
        if trainer.current_epoch == 1:
            graph = fg.trace(model, torch.zeros(2, 64))
            graph.grow(model.hidden, 64, optimizer=trainer.optimizers)


def train(data: demo_data.Data, folder: str, resume: str | None = None) -> Classifier:
    torch.manual_seed(0)
    model = Classifier()
    saver = ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    trainer = L.Trainer(
        max_epochs=4,
        callbacks=[Widen(), saver],
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(TensorDataset(data.train_x, data.train_y), 64), ckpt_path=resume)
    return model.eval()


def main() -> None:
    data = demo_data.digits()
    with tempfile.TemporaryDirectory() as folder:
        whole = train(data, f"{folder}/whole")
        resumed = train(data, f"{folder}/resumed", resume=f"{folder}/whole/epoch=1.ckpt")
    accuracy = (resumed(data.test_x).argmax(1) == data.test_y).float().mean()
    same = all(map(torch.equal, whole.parameters(), resumed.parameters()))
    print(f"{resumed.hidden}, accuracy {accuracy:.1%}")
    print(f"resumed run equals the whole one: {same}")


if __name__ == "__main__":
    main()
