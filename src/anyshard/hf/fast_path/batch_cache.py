"""The cache of a rectangular batch, whose rows all have the same number of tokens."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from anyshard._native import Cache, Segment
from anyshard.decoder import PAGE_TOKENS, count_pages
from anyshard.spec.components import KvShape


class BatchCache:
    """Rows may share pages, as beams do.

    A row's tokens are shifted so that the first after its padding starts a page. It then gets the same bits as alone.
    """

    def __init__(self, shapes: list[KvShape], paddings: Sequence[int]) -> None:
        self.shapes, self.pages = shapes, Cache(shapes)
        self.length = 0
        self._shifts = [-padding % PAGE_TOKENS for padding in paddings]
        self._tables: list[list[int]] = [[] for _ in paddings]

    @property
    def rows(self) -> int:
        return len(self._tables)

    def select(self, rows: Sequence[int]) -> None:
        self._shifts = [self._shifts[row] for row in rows]
        self._tables = [list(self._tables[row]) for row in rows]

    def make_room(self, count: int) -> None:
        """Gives each row pages of its own for this many more tokens."""
        for table, shift in zip(self._tables, self._shifts):
            del table[count_pages(shift + self.length) :]
        used = set(itertools.chain.from_iterable(self._tables))
        unused = (page for page in itertools.count() if page not in used)
        last_pages = set()
        for table, shift in zip(self._tables, self._shifts):
            if table and (shift + self.length) % PAGE_TOKENS:
                if table[-1] in last_pages:
                    shared, table[-1] = table[-1], next(unused)
                    self.pages.copy_page(shared, table[-1])
                last_pages.add(table[-1])
            table += itertools.islice(unused, count_pages(shift + self.length + count) - len(table))

    def segments(self, count: int, mask: Tensor | None) -> list[Segment]:
        """Those of the next tokens, for which there must be room. `mask` says which of each row's tokens are seen."""
        masks = [None] * self.rows if mask is None else mask.numpy()
        return [
            Segment(
                pages=table,
                first_slot=shift + self.length,
                count=count,
                outputs=count,
                unmasked=_mask_words(own_mask, shift, len(table)),
            )
            for table, shift, own_mask in zip(self._tables, self._shifts, masks)
        ]

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        """Stores the last tokens of a layer, from tensors of shape (rows, KV heads, tokens, head dim)."""
        first = self.length - keys.shape[2]
        for table, shift, own_keys, own_values in zip(self._tables, self._shifts, keys, values):
            self.pages.write(layer, table, shift + first, own_keys.contiguous(), own_values.contiguous())

    def read(self, layer: int, tokens: int) -> tuple[Tensor, Tensor]:
        """The keys and values of the last tokens of a layer."""
        shape = self.rows, self.shapes[layer].heads, tokens, self.shapes[layer].head_dim
        keys, values = (torch.empty(shape, dtype=torch.float32, device="cpu") for _ in range(2))
        for table, shift, own_keys, own_values in zip(self._tables, self._shifts, keys, values):
            self.pages.read(layer, table, shift + self.length - tokens, own_keys, own_values)
        return keys, values


def _mask_words(mask: np.ndarray | None, shift: int, pages: int) -> list[int]:
    """A bit for each slot of each page."""
    if mask is None and shift == 0:
        return []
    slots = np.ones(pages * PAGE_TOKENS, dtype=bool)
    slots[:shift] = False
    if mask is not None:
        slots[shift : shift + len(mask)] = mask
    return np.packbits(slots, bitorder="little").view("<u8").tolist()
