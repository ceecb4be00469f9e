"""The C++ module. It checks each tensor's device, dtype, size and storage, and raises ValueError if one is wrong."""

from collections.abc import Callable, Sequence
from enum import Enum

from torch import Tensor

# Kernels: see csrc/kernels/kernel_set.h

class Format:
    def __init__(self, *, n: int, k: int, lead: int, bits: int, group_blocks: int, zero_point: bool) -> None: ...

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
    ) -> None: ...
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

# The decoder layer: see csrc/decoder/layer.h

class ActivationFunction(Enum):
    SILU = 0
    GELU_TANH = 1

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
        bias: list[Tensor],
        stacked: int = 1,
    ) -> None: ...

class Router:
    def __init__(self, *, weight: Tensor, experts: int, top_k: int, renormalizes: bool) -> None: ...

class DecoderLayer:
    def __init__(
        self,
        kernel_set: KernelSet,
        *,
        heads: HeadCounts,
        scaling: float,
        activation: ActivationFunction,
        is_gated: bool,
        qkv_proj: Sequence[Linear],
        o_proj: Sequence[Linear],
        up_proj: Sequence[Linear],
        down_proj: Sequence[Linear],
        before_attention: Norm,
        before_mlp: Norm,
        after_attention: Norm | None,
        after_mlp: Norm | None,
        query_norm: Norm | None,
        key_norm: Norm | None,
        sublayer_scale: float = 1.0,
        router: Router | None = None,
    ) -> None: ...
    def project(self, x: Tensor, qkv: Tensor, *, cos: Tensor | None, sin: Tensor | None) -> None: ...
    def complete(
        self,
        x: Tensor,
        qkv: Tensor,
        out: Tensor,
        *,
        keys: Tensor,
        values: Tensor,
        stores_last: bool,
        mask: Tensor | None,
        softcap: float,
        all_reduce: Callable[[Tensor], None] | None,
    ) -> None: ...
