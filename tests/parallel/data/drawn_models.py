"""Small models and losses, drawn at random, for the property test."""

import random

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

CLASSES = 5


class Branching(nn.Module):
    """Rows whose first feature is large take a second head. It may have batch norm, attention and dropout."""

    def __init__(self, seed, compares_rows=False, drops=False):
        super().__init__()
        rng = random.Random(seed)
        width = rng.choice([4, 40])
        self.first, self.again, self.twin = nn.Linear(4, width), nn.Linear(width, width), nn.Linear(width, width)
        self.head, self.rare, self.unused, self.empty = (nn.Linear(width, n) for n in (CLASSES, CLASSES, 2, 0))
        self.twin.weight = self.again.weight
        self.first.bias.requires_grad_(rng.random() < 0.5)
        self.norm = nn.BatchNorm1d(3, affine=rng.random() < 0.5) if compares_rows else nn.Identity()
        self.p = 0.3 * drops
        self.reentrant = rng.choice([None, False, True])
        self.double()

    def block(self, layer, hidden):
        hidden = functional.dropout(self.norm(layer(hidden)), self.p)
        return hidden + functional.scaled_dot_product_attention(*[hidden[:, None]] * 3, dropout_p=self.p)[:, 0]

    def forward(self, x):
        hidden = self.first(x).tanh()
        for layer in (self.again, self.twin):
            plain = self.reentrant is None
            hidden = (
                self.block(layer, hidden)
                if plain
                else checkpoint(self.block, layer, hidden, use_reentrant=self.reentrant)
            )
        y, chosen = self.head(hidden) + self.empty(hidden).sum(), x[:, 0, 0] > 1.2
        return y.index_put((chosen,), self.rare(hidden[chosen]), accumulate=True) if chosen.any() else y


def batch_of(rows):
    """Inputs, and labels of which a row may have none."""
    labels = torch.randint(CLASSES, (rows, 3))
    return torch.randn(rows, 3, 4).double(), labels.masked_fill(torch.rand(rows, 3) < torch.rand(rows, 1), -100)


def _weights():
    return torch.arange(1.0, CLASSES + 1).double()


def _targets(labels):
    return functional.one_hot(labels.clamp(min=0), CLASSES).double()


# Each takes logits of (rows, 3, CLASSES), and labels.
MEANS = {
    "elements": lambda y, labels: y.square().mean(),
    "labels": lambda y, labels: functional.cross_entropy(y.flatten(0, 1), labels.flatten()),
    "class weights": lambda y, labels: functional.cross_entropy(y.mT, labels, _weights()),
    "smoothed": lambda y, labels: functional.cross_entropy(y.mT, labels, _weights(), label_smoothing=0.2),
    "soft targets": lambda y, labels: functional.cross_entropy(y[:, 0], _targets(labels[:, 0])),
    "selected": lambda y, labels: functional.mse_loss(y[labels >= 0], _targets(labels[labels >= 0])),
    "selected l1": lambda y, labels: functional.l1_loss(y[labels > 1], _targets(labels[labels > 1])),
    "binary": lambda y, labels: functional.binary_cross_entropy_with_logits(
        y[labels != 0], _targets(labels)[labels != 0]
    ),
    "masked": lambda y, labels: (y.sin().sum(2) * (labels >= 0)).sum() / (labels >= 0).sum(),
    "divergence": lambda y, labels: functional.kl_div(y.log_softmax(2), _targets(labels), reduction="batchmean"),
    "by feature": lambda y, labels: y.cos().mean(0).sum(),
}


def _contrastive(y, labels, gather):
    whole = gather(y)
    return functional.cross_entropy(whole[:, 0] @ whole[:, 1].T, torch.arange(len(whole)))


def _against_all(y, labels, gather):
    return (y[:, 0] @ gather(y[:, 1]).T).logsumexp(1).mean()


COMPARING = {"contrastive": _contrastive, "against all": _against_all}


def drawn_loss(rng, compares_rows):
    """A sum of one to three means, as a function of logits, labels and the function that gathers rows."""
    names = rng.sample(list(MEANS), rng.choice([1, 1, 2, 3]))
    names += rng.sample(list(COMPARING), rng.randint(0, 1)) if compares_rows else []
    factors, stacks = [rng.choice([1, 1, 0.5, -0.25]) for _ in names], rng.random() < 0.3

    def loss(y, labels, gather):
        terms = [
            factor * (MEANS[name](y, labels) if name in MEANS else COMPARING[name](y, labels, gather))
            for name, factor in zip(names, factors)
        ]
        return torch.stack(terms).mean() if stacks else sum(terms)

    return loss
