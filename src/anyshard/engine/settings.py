"""Which model an engine runs, and how."""

from dataclasses import dataclass, field
from itertools import chain

from anyshard.spec.widths import Widths
from anyshard.store.model_files import ModelFiles, Source, find_files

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
    is_pinned: bool = False  # to a NUMA node: by those, or by itself under torchrun
    widths: Widths = field(default_factory=Widths)
    dtype: str = "float32"
    cache_bytes: int = DEFAULT_CACHE_BYTES  # of all ranks together
    cache_bits: int = 16
    prefix_reuse: bool = True
    speculation: bool = True
    draft_model: str | None = None

    def __post_init__(self) -> None:
        if self.split not in ("auto", "tensor", "layers"):
            raise ValueError(f'split must be "auto", "tensor" or "layers", not {self.split!r}')
        if type(self.cache_bytes) is not int or self.cache_bytes < 1:
            raise ValueError(f"cache_bytes must be a positive int, not {self.cache_bytes!r}")
        if type(self.cache_bits) is not int or self.cache_bits not in (8, 16):
            raise ValueError(f"cache_bits must be 8 or 16, not {self.cache_bits!r}")
        if self.draft_model is not None and not self.speculation:
            raise ValueError("a draft model is for speculation, which is turned off")

    def find_sources(self) -> list[Source]:
        """The model's files, and any draft model's. The hub is asked for their commits, and nothing waits for it."""
        sources = [find_files(self.model, self.revision, self.adapter)]
        sources += [] if self.draft_model is None else [find_files(self.draft_model)]
        for files in chain(*sources):
            if isinstance(files, ModelFiles) and not files.is_local:
                files.hub.ask_ahead()
        return sources
