"""The C++ module. It checks each array's dtype, size and memory, and raises ValueError if one is wrong."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from torch import Tensor

# C-contiguous, on the CPU, and aligned to its elements. It may be read-only unless it is written.
_Array: TypeAlias = Tensor | np.ndarray | memoryview | bytearray | bytes

# Kernels: see csrc/kernels/kernel_set.h

class Format:
    def __init__(
        self,
        *,
        n: int,
        k: int,
        lead: int,
        bits: int,
        group_blocks: int,
        zero_point: bool,
        has_half_groups: bool = False,
        has_factors: bool = False,
        is_wide: bool = False,
        is_trellis: bool = False,
        level_bits: int | None = None,
        table: Sequence[int] = (),
    ) -> None: ...

class KernelSet:
    def with_threads(self, count: int) -> KernelSet: ...
    def multiply(
        self,
        format: Format,
        x: _Array,
        codes: _Array,
        scales: _Array,
        bias: _Array | None,
        out: _Array,
        column_scales: _Array | None = None,
        column_order: _Array | None = None,
    ) -> None: ...
    def multiply_grouped(
        self,
        format: Format,
        x: _Array,
        codes: _Array,
        scales: _Array,
        rows: _Array,
        experts: _Array,
        out: _Array,
        column_scales: _Array | None = None,
        column_order: _Array | None = None,
    ) -> None: ...
    def decode(self, format: Format, codes: _Array, scales: _Array, first_block: int, out: _Array) -> None: ...
    def pack(self, format: Format, quads: _Array, codes: _Array) -> None: ...
    def multiply_wide(self, x: _Array, weight: _Array, is_bfloat16: bool, out: _Array) -> None: ...
    def rotate(self, format: Format, weights: _Array, column_scales: _Array) -> None: ...
    def fit(self, format: Format, weights: _Array, scales: _Array, codes: _Array) -> None: ...
    def encode(self, format: Format, weights: _Array, scales: _Array, codes: _Array) -> None: ...
    def feed_back(
        self,
        format: Format,
        *,
        weights: _Array,
        targets: _Array,
        shares: _Array,
        costs: _Array,
        trials: int,
        rounded: _Array,
        codes: _Array,
        scales: _Array,
    ) -> None: ...

def load_kernel_sets(libtorch_path: str | None = None) -> dict[str, KernelSet]: ...

# Shared memory, on Linux alone: see csrc/comm/channel.h

class Route:
    def __init__(self, *, start: int, sent: int, received: int) -> None: ...

class Channel:
    MAX_RANKS: int
    def __init__(
        self,
        fd: int,
        *,
        rank: int,
        size: int,
        first_rank: int = 0,
        spins: bool,
        timeout_seconds: float,
        poll: Callable[[], None] | None = None,
    ) -> None: ...
    @staticmethod
    def create_file(name: str) -> int: ...
    @staticmethod
    def file_bytes(size: int) -> int: ...
    def has_ended(self, peer: int) -> bool: ...
    def all_reduce(self, label: str, data: _Array) -> None: ...
    def all_to_all(self, label: str, data: _Array, result: _Array, routes: Sequence[Route]) -> None: ...

class Host:
    def __init__(self, *, name: str, ranks: int, socket: int) -> None: ...

class Network:
    def __init__(
        self,
        local: Channel | None,
        *,
        rank: int,
        hosts: Sequence[Host],
        spins: bool,
        timeout_seconds: float,
        poll: Callable[[], None] | None = None,
    ) -> None: ...
    def all_gather(self, label: str, data: _Array, result: _Array, counts: Sequence[int]) -> None: ...

# A rank's part of a model: see csrc/decoder/model.h

class Norm:
    def __init__(
        self, *, weight: _Array, bias: _Array | None, epsilon: float, weight_offset: float, subtracts_mean: bool
    ) -> None: ...

class Linear:
    def __init__(
        self,
        *,
        format: Format,
        codes: _Array,
        scales: _Array,
        column_scales: _Array | None = None,
        column_order: _Array | None = None,
        bias: Sequence[_Array],
        stacked: int = 1,
        first_panel: int = 0,
        stored_panels: int | None = None,
    ) -> None: ...

class Embedding:
    def __init__(
        self, *, table: _Array | Linear, rows: Sequence[int], scale: float = 1.0, dtype: str = "float32"
    ) -> None: ...

class Rope:
    def __init__(self, *, frequencies: _Array, scale: float) -> None: ...

_Field: TypeAlias = bool | int | float | str | Norm | Linear | Sequence[Linear] | Sequence[int] | _Array | None

# Each kind's fields are in its file in csrc/decoder/blocks/.
class Block:
    def __init__(self, kind: str, **fields: _Field) -> None: ...

class OutputLayer:
    def __init__(
        self, *, linear: Linear, vocabulary: Sequence[int], divisor: float = 1.0, softcap: float = 0.0
    ) -> None: ...

class Model:
    def __init__(
        self,
        *,
        rank: int,
        hidden: Sequence[int],
        tokens: Embedding | None,
        positions: Embedding | None = None,
        input_scale: float = 1.0,
        ropes: Sequence[Rope],
        blocks: Sequence[Block],
        final_norm: Norm,
        output: OutputLayer | None = None,
        has_last_layer: bool = True,
    ) -> None: ...

# The decoder: see csrc/bindings/decoder.cpp

class Cache:
    PAGE_TOKENS: int
    def __init__(self, layers: Sequence[tuple[int, int, int]]) -> None: ...  # KV heads, head size and bits of each
    @property
    def page_bytes(self) -> int: ...
    def copy_page(self, source: int, target: int) -> None: ...
    def read(self, layer: int, pages: Sequence[int], first_slot: int, keys: _Array, values: _Array) -> None: ...
    def write(self, layer: int, pages: Sequence[int], first_slot: int, keys: _Array, values: _Array) -> None: ...

class Segment:
    def __init__(
        self, *, pages: Sequence[int], first_slot: int, count: int, outputs: int, unmasked: Sequence[int] = ()
    ) -> None: ...

_Peers: TypeAlias = Channel | Network | Callable[[bytearray, list[int]], _Array] | None

def step(
    kernel_set: KernelSet,
    model: Model,
    cache: Cache,
    *,
    segments: Sequence[Segment],
    inputs: list[int] | _Array,
    positions: Sequence[int],
    out: _Array,
    threads: int,
    peers: _Peers,
) -> list[int]: ...
def finish(
    kernel_set: KernelSet, model: Model, *, residual: _Array, out: _Array, threads: int, peers: _Peers
) -> list[int]: ...
def sample(
    kernel_set: KernelSet, logits: _Array, *, temperature: float, top_k: int, top_p: float, min_p: float, draw: float
) -> int: ...
def log_probabilities(kernel_set: KernelSet, logits: _Array, tokens: Sequence[int]) -> list[float]: ...
