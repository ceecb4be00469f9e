"""Splits the terms that LoRA adds to a split layer: `layer(x) + up(down(dropout(x)))`.

Their parameters stay plain and whole, since they are small. So they are initialized, saved and loaded as in one
process, and each rank uses its own features of them.
"""

from collections.abc import Iterable
from typing import NamedTuple

from torch import nn

from anyshard.parallel.tensor.forwards import ColumnForward, GatheringForward, RowForward, is_split
from anyshard.parallel.tensor.region import Region
from anyshard.parallel.tensor.split import Padded, Split

_WRAPPED = "_wrapped_split_layer"


class LowRankTerm(NamedTuple):
    dropout: nn.Module
    down: nn.Linear
    up: nn.Linear


def sees_own_features(layer: nn.Module) -> bool:
    """Whether the code around a layer has only this rank's part of its inputs or of its outputs."""
    forward = vars(layer).get("forward")
    return isinstance(forward, (ColumnForward, RowForward)) and not isinstance(forward, GatheringForward)


def split_low_rank_terms(wrapper: nn.Module, layer: nn.Module, name: str, terms: Iterable[LowRankTerm]) -> None:
    """`wrapper` has taken the place of `layer`, to which it adds these terms. Some may be split already."""
    forward = vars(layer)["forward"]
    for term in terms:
        if is_split(term.down):
            continue
        if isinstance(forward, ColumnForward):
            _split_beside_column(term, forward)
        else:
            _split_beside_row(term, forward, name)
    vars(wrapper)[_WRAPPED] = layer


def without_low_rank_terms(module: nn.Module) -> nn.Module:
    """The split layer within a wrapper whose terms are split. Any other module is returned as it is."""
    return vars(module).get(_WRAPPED, module)


def _split_beside_column(term: LowRankTerm, column: ColumnForward) -> None:
    """Every rank computes all of `down` within the region, so the input's gradient is summed once for both layers."""
    region, size, ranks = column.region, term.down.out_features, column.context.size
    shared = Split(size, [[(0, size)]] * ranks, [Padded(size, [(0, size)])] * ranks)
    term.dropout.register_forward_pre_hook(_Dropout(region).share_mask)
    down = ColumnForward(term.down, region, shared, transposed=False, reads_region=column.reads_region)
    down.install(term.down.weight)
    ColumnForward(term.up, region, column.split, transposed=False, reads_region=True).install(term.up.weight)


def _split_beside_row(term: LowRankTerm, row: RowForward, name: str) -> None:
    """`down` is a row layer of its own, and `up` is outside any region."""
    region = row.region.another(name)
    term.dropout.register_forward_pre_hook(_Dropout(region).draw_own_mask)
    RowForward(term.down, region, row.split, transposed=False).install(term.down.weight)


class _Dropout:
    """Hooks that choose the random numbers for a term's input."""

    def __init__(self, region: Region) -> None:
        self._region = region

    def share_mask(self, *_: object) -> None:
        self._region.draw_shared_numbers()

    def draw_own_mask(self, *_: object) -> None:
        self._region.draw_own_numbers()
