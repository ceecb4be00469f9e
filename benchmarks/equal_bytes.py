"""The default format's KL divergence over that of `group_size=128`, which takes the same bytes. Neither has data."""

from functools import partial

import torch

from anyshard.convert.formats.folder import ModelFolder
from anyshard.hf.pretrained import load_model
from anyshard.spec.widths import Widths
from benchmarks.divergence import LONG_TOKENS, Divergences, Judge, logits_of
from benchmarks.quality import CASES
from benchmarks.timing import print_table

WIDTHS = (2, 3, 4)


def compare(model: str) -> list[str]:
    judge = Judge(model, LONG_TOKENS)

    def divergence(widths: Widths) -> Divergences:
        loaded = load_model(partial(ModelFolder, model), None, widths, None, None)
        return judge.divergences(logits_of(loaded.model))

    pairs = [(divergence(Widths(bits)), divergence(Widths(bits, 128))) for bits in WIDTHS]
    return [f"{own.mean:.3g} / {other.mean:.3g} = {own.over(other)}" for own, other in pairs]


if __name__ == "__main__":
    torch.set_num_threads(2)
    rows = [
        [model.rpartition("/")[2], *compare(model)] for model in dict.fromkeys(each.model for each in CASES.values())
    ]
    print_table(["KL", *(f"{bits} bits" for bits in WIDTHS)], rows)
