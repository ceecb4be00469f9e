"""The C++ module. It checks each tensor's device, dtype, size and storage, and raises ValueError if one is wrong."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import TypeAlias

from torch import Tensor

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
    ) -> None: ...

class KernelSet:
    def multiply(
        self,
        format: Format,
        x: Tensor,
        codes: Tensor,
        scales: Tensor,
        bias: Tensor | None,
        out: Tensor,
        column_scales: Tensor | None = None,
        column_order: Tensor | None = None,
    ) -> None: ...
    def multiply_grouped(
        self,
        format: Format,
        x: Tensor,
        codes: Tensor,
        scales: Tensor,
        rows: Tensor,
        experts: Tensor,
        out: Tensor,
        column_scales: Tensor | None = None,
        column_order: Tensor | None = None,
    ) -> None: ...
    def decode(self, format: Format, codes: Tensor, scales: Tensor, first_block: int, out: Tensor) -> None: ...
    def pack(self, format: Format, quads: Tensor, codes: Tensor) -> None: ...
    def multiply_wide(self, x: Tensor, weight: Tensor, is_bfloat16: bool, out: Tensor) -> None: ...
    def rotate(self, format: Format, weights: Tensor, column_scales: Tensor) -> None: ...
    def fit(self, format: Format, weights: Tensor, scales: Tensor, codes: Tensor) -> None: ...
    def encode(self, format: Format, weights: Tensor, scales: Tensor, codes: Tensor) -> None: ...
    def feed_back(
        self,
        format: Format,
        *,
        weights: Tensor,
        targets: Tensor,
        shares: Tensor,
        costs: Tensor,
        trials: int,
        rounded: Tensor,
        scales: Tensor,
    ) -> None: ...

def load_kernel_sets(libtorch_path: str) -> dict[str, KernelSet]: ...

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
    def all_reduce(self, label: str, data: Tensor) -> None: ...
    def all_to_all(self, label: str, data: Tensor, result: Tensor, routes: Sequence[Route]) -> None: ...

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
    def all_gather(self, label: str, data: Tensor, result: Tensor, counts: Sequence[int]) -> None: ...

# A rank's part of a model: see csrc/decoder/model.h

class ActivationFunction(Enum):
    SILU = 0
    GELU_TANH = 1
    CLAMPED_SWIGLU = 2

class Gates(Enum):
    NONE = 0
    HALVES = 1
    PAIRS = 2

class Activation:
    def __init__(self, function: ActivationFunction, *, slope: float = 1.0, limit: float = 0.0) -> None: ...

class HeadCounts:
    def __init__(self, *, head_dim: int, query_count: int, kv_count: int, queries_per_kv: int, first: int) -> None: ...

class Norm:
    def __init__(
        self, *, weight: Tensor, bias: Tensor | None, epsilon: float, weight_offset: float, subtracts_mean: bool
    ) -> None: ...

class Linear:
    def __init__(
        self,
        *,
        format: Format,
        codes: Tensor,
        scales: Tensor,
        column_scales: Tensor | None = None,
        column_order: Tensor | None = None,
        bias: list[Tensor],
        stacked: int = 1,
    ) -> None: ...

class Embedding:
    def __init__(self, *, table: Tensor | Linear, rows: Sequence[int], scale: float = 1.0) -> None: ...

class Rotary:
    def __init__(self, *, frequencies: Tensor, scale: float) -> None: ...

class Router:
    def __init__(
        self, *, weight: Tensor, bias: Tensor | None = None, experts: int, top_k: int, renormalizes: bool
    ) -> None: ...

class Attention:
    def __init__(
        self,
        *,
        heads: HeadCounts,
        qkv_proj: Sequence[Linear],
        o_proj: Linear,
        inner: Sequence[int],
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
        rotary: int | None = None,
        window: int | None = None,
        scaling: float,
        softcap: float = 0.0,
        sinks: Tensor | None = None,
    ) -> None: ...

class Mlp:
    def __init__(
        self,
        *,
        up_proj: Sequence[Linear],
        down_proj: Linear,
        inner: Sequence[int],
        activation: Activation,
        gates: Gates,
        router: Router | None = None,
    ) -> None: ...

class Layer:
    def __init__(
        self,
        *,
        attention: Attention,
        mlp: Mlp,
        before_attention: Norm,
        before_mlp: Norm,
        after_attention: Norm | None = None,
        after_mlp: Norm | None = None,
        scale: float = 1.0,
    ) -> None: ...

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
        rotaries: Sequence[Rotary],
        layers: Sequence[Layer],
        final_norm: Norm,
        output: OutputLayer | None = None,
        has_last_layer: bool = True,
    ) -> None: ...

# The decoder: see csrc/bindings/decoder.cpp

class Cache:
    PAGE_TOKENS: int
    def __init__(
        self, *, layers: int, kv_heads: int, head_dim: int, bits: int, wide_layers: Sequence[int] = ()
    ) -> None: ...
    @property
    def page_bytes(self) -> int: ...
    def copy_page(self, source: int, target: int) -> None: ...
    def read(self, layer: int, pages: Sequence[int], first_slot: int, keys: Tensor, values: Tensor) -> None: ...
    def write(self, layer: int, pages: Sequence[int], first_slot: int, keys: Tensor, values: Tensor) -> None: ...

class Segment:
    def __init__(
        self, *, pages: Sequence[int], first_slot: int, count: int, outputs: int, unmasked: Sequence[int] = ()
    ) -> None: ...

_Peers: TypeAlias = Channel | Network | Callable[[bytearray, list[int]], Tensor] | None

def step(
    kernel_set: KernelSet,
    model: Model,
    cache: Cache,
    *,
    segments: Sequence[Segment],
    inputs: list[int] | Tensor,
    positions: Sequence[int],
    out: Tensor,
    threads: int,
    peers: _Peers,
) -> list[int]: ...
def finish(
    kernel_set: KernelSet, model: Model, *, residual: Tensor, out: Tensor, threads: int, peers: _Peers
) -> list[int]: ...
def sample(
    kernel_set: KernelSet, logits: Tensor, *, temperature: float, top_k: int, top_p: float, min_p: float, draw: float
) -> int: ...
def log_probabilities(kernel_set: KernelSet, logits: Tensor, tokens: Sequence[int]) -> list[float]: ...
