"""Which model an engine runs, and how."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import torch

from anyshard.models.widths import Widths
from anyshard.planning.wish import Wish, check_split

if TYPE_CHECKING:
    from anyshard.convert.formats.folder import ModelFolder

DEFAULT_CACHE_BYTES = 4 * 10**9


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: str
    revision: str | None = None
    adapter: str | None = None
    shares: list[float]  # one for each rank
    finds_shares: bool = False  # by measuring the ranks, in place of those
    split: str = "auto"
    cores: list[list[int]] | None = None  # to pin each rank to
    widths: Widths = field(default_factory=Widths)
    dtype: torch.dtype | str | None = None
    cache_bytes: int = DEFAULT_CACHE_BYTES  # of all ranks together
    cache_bits: int = 16
    prefix_reuse: bool = True
    speculation: bool = True
    draft_model: str | None = None

    def __post_init__(self) -> None:
        check_split(self.split)
        if type(self.cache_bytes) is not int or self.cache_bytes < 1:
            raise ValueError(f"cache_bytes must be a positive int, not {self.cache_bytes!r}")
        if type(self.cache_bits) is not int or self.cache_bits not in (8, 16):
            raise ValueError(f"cache_bits must be 8 or 16, not {self.cache_bits!r}")
        if self.draft_model is not None and not self.speculation:
            raise ValueError("a draft model is for speculation, which is turned off")

    @property
    def wish(self) -> Wish:
        return Wish(self.split, None if self.finds_shares else self.shares, self.cache_bytes, self.cache_bits)

    @cached_property
    def folder(self) -> "ModelFolder":
        """It is kept, and goes to the ranks with the settings, so that all files come from one commit of the hub."""
        return _folder(self.model, self.revision, self.adapter)

    @cached_property
    def draft_folder(self) -> "ModelFolder | None":
        return None if self.draft_model is None else _folder(self.draft_model, None, None)


def _folder(name: str, revision: str | None, adapter: str | None) -> "ModelFolder":
    from anyshard.convert.formats.finding import find_model  # which takes seconds, as it needs transformers

    return find_model(name, revision, adapter)
