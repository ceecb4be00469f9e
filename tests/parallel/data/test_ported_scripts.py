"""Scripts as they are written for DDP, with only the changes that docs/porting.md lists, against one process."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close
from torch.utils.data import DataLoader, default_collate

import anyshard as ash
from tests.parallel.data.helpers import wholes
from tests.ranks import on
from tests.tiny import tiny_model


class LanguageModel:
    """With padding and accumulation."""

    accumulation = 2

    def model(self):
        return tiny_model().train()

    def dataset(self):
        return [torch.randint(3, 100, (2 + index * 7 % 13,)) for index in range(19)]

    def collate(self, rows):
        labels = pad_sequence(rows, batch_first=True, padding_value=-100)
        return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}

    def loss(self, model, batch, gather):
        return model(**batch).loss


class ConvNet:
    """With batch norm and class weights."""

    accumulation, collate = 1, staticmethod(default_collate)

    def model(self):
        layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.Conv2d(8, 4, 3), nn.SyncBatchNorm(4)]
        return nn.Sequential(*layers, nn.ReLU(True), nn.Flatten(), nn.Linear(16, 3))

    def dataset(self):
        return [(torch.randn(3, 6, 6), index * index % 3) for index in range(19)]

    def loss(self, model, batch, gather):
        return nn.CrossEntropyLoss(weight=torch.tensor([1.0, 6, 3]))(model(batch[0]), batch[1])


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.images, self.texts, self.scale = nn.Linear(6, 4), nn.EmbeddingBag(20, 4), nn.Parameter(torch.tensor(1.0))

    def forward(self, images, texts):
        return functional.normalize(self.images(images)) * self.scale.exp(), functional.normalize(self.texts(texts))


class TwoTowers:
    """With the other ranks' rows as negatives."""

    accumulation, collate, model = 1, staticmethod(default_collate), Towers

    def dataset(self):
        return [(torch.randn(6), torch.randint(20, (3,))) for _ in range(19)]

    def loss(self, model, batch, gather):
        images, texts = map(gather, model(*batch))
        logits, targets = images @ texts.T, torch.arange(len(images))
        return (functional.cross_entropy(logits, targets) + functional.cross_entropy(logits.T, targets)) / 2


def train(script, model, loader, sampler, gather):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2 * len(loader))
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for step, batch in enumerate(loader, 1):
            syncs = step % script.accumulation == 0
            with nullcontext() if syncs else getattr(model, "no_sync", nullcontext)():
                if batch is None:
                    model.backward(None)
                else:
                    (script.loss(model, batch, gather) / script.accumulation).backward()
            if syncs:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
    return wholes(model.state_dict())


class Shuffled:
    """One process's batches of 6, in the order of ShardSampler."""

    def set_epoch(self, epoch):
        self.order = torch.randperm(19, generator=torch.Generator().manual_seed(epoch))

    def __len__(self):
        return 4

    def __iter__(self):
        return (batch.tolist() for batch in self.order.split(6))


@pytest.mark.parametrize("script", [LanguageModel(), ConvNet(), TwoTowers()], ids=lambda each: type(each).__name__)
@pytest.mark.parametrize("shard", [False, True])
@on(3)
def test_a_ported_script_matches_one_process(script, shard):
    mesh = ash.init()
    torch.manual_seed(0)
    dataset, module, sampler = script.dataset(), script.model(), Shuffled()
    start = {name: each.clone() for name, each in module.state_dict().items()}
    dense = script.model()
    dense.load_state_dict(start)
    if isinstance(script, ConvNet):
        dense[4] = nn.BatchNorm2d(4)
    loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=script.collate)
    expected = train(script, dense, loader, sampler, lambda rows: rows)

    sampler = ash.ShardSampler(dataset, mesh, shares=(3, 2, 1), batch_size=6)
    loader = ash.lockstep(DataLoader(dataset, batch_sampler=sampler, collate_fn=script.collate), mesh)
    model = ash.DataParallel(module, mesh, shard=shard)
    assert_close(train(script, model, loader, sampler, lambda rows: ash.all_gather(rows, mesh)), expected)
