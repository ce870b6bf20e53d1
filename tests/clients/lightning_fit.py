"""Trains with DDP on two ranks, and stays connected until the ranks of a second job are too."""

import os
import pathlib
import time

import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def on_train_end(self):
        assert self.trainer.world_size == 2
        pathlib.Path(f"trained.{os.environ['SLURM_JOB_ID']}.{self.global_rank}").touch()
        while len(list(pathlib.Path().glob("trained.*"))) < 4:
            time.sleep(0.1)


trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_steps=2, barebones=True)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(8, 1)))
