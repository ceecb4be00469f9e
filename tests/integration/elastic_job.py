"""Trains until a file named `stop` appears in its folder. It prints each step's number, ranks and loss."""

import sys
import time
from itertools import count
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import anyshard as ash

SAVE_EVERY = 3


def train(folder, most_steps=None):
    mesh = ash.init()
    torch.manual_seed(0)
    dataset = TensorDataset(torch.randn(37, 4).double(), torch.randn(37, 1).double())
    model = ash.DataParallel(nn.Sequential(nn.Linear(4, 9), nn.Tanh(), nn.Linear(9, 1)).double(), mesh, shard=True)
    optimizer, sampler = torch.optim.AdamW(model.parameters(), lr=0.01), ash.ShardSampler(dataset, mesh, batch_size=5)
    loader = ash.lockstep(DataLoader(dataset, batch_sampler=sampler), mesh)
    state, checkpoints = {"model": model, "optimizer": optimizer, "loader": loader, "step": 0}, ash.Checkpoints(folder)
    checkpoints.load(state)
    for epoch in count(sampler.epoch):
        sampler.set_epoch(epoch)
        for batch in loader:
            loss = model.backward(None if batch is None else (model(batch[0]) - batch[1]).square().mean())
            optimizer.step()
            optimizer.zero_grad()
            state["step"] += 1
            yield state["step"], mesh.size(), float(loss)
            if state["step"] % SAVE_EVERY == 0:
                checkpoints.save(state, state["step"], background=True)
            if ash.all_reduce(torch.tensor((folder / "stop").exists()), mesh, "max") or state["step"] == most_steps:
                return


if __name__ == "__main__":
    for report in train(Path(sys.argv[1])):
        print(*report, flush=True)
        time.sleep(0.1)
