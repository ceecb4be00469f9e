class Engine:
    def multiply(
        self,
        m: int,
        n: int,
        k: int,
        lead: int,
        bits: int,
        group_blocks: int,
        zero_point: bool,
        is_bfloat16: bool,
        x: int,
        codes: int,
        scales: int,
        bias: int,
        out: int,
        /,
    ) -> None: ...
    def fit(
        self, n: int, k: int, bits: int, group_blocks: int, zero_point: bool, weights: int, scales: int, codes: int, /
    ) -> None: ...
    def encode(
        self, n: int, k: int, bits: int, group_blocks: int, zero_point: bool, weights: int, scales: int, codes: int, /
    ) -> None: ...

def engines(parallel_for: int, /) -> dict[str, Engine]: ...

class Channel:
    MOST_RANKS: int
    def __init__(self, fd: int, rank: int, size: int, spins: bool, timeout: float, /) -> None: ...
    @staticmethod
    def file_bytes(size: int, /) -> int: ...
    def all_reduce(self, label: str, type: int, data: int, count: int, /) -> None: ...
    def exchange(
        self, label: str, data: int, starts: list[int], sent: list[int], result: int, received: list[int], /
    ) -> None: ...

class Norm:
    def __init__(self, weight: int, bias: int, epsilon: float, offset: float, is_centred: bool, /) -> None: ...

class Projection:
    def add_layer(
        self, n: int, k: int, lead: int, bits: int, group_blocks: int, zero_point: bool, codes: int, scales: int, /
    ) -> None: ...
    def add_bias(self, bias: int, count: int, /) -> None: ...

class DecoderLayer:
    def __init__(
        self,
        engine: Engine,
        sizes: tuple[int, ...],
        scaling: float,
        softcap: float,
        is_silu: bool,
        is_gated: bool,
        projections: list[Projection],
        norms: list[Norm | None],
        /,
    ) -> None: ...
    def project(self, rows: int, x: int, cos: int, sin: int, stride: int, rotated: int, projected: int, /) -> None: ...
    def attend(
        self,
        rows: int,
        projected: int,
        keys: tuple[int, ...],
        values: tuple[int, ...],
        tokens: int,
        appends: bool,
        allowed: int,
        added: int,
        mask_stride: int,
        attended: int,
        /,
    ) -> None: ...
    def feed_forward(self, rows: int, x: int, attended: int, out: int, /) -> None: ...
    def finish(self, rows: int, residual: int, out: int, /) -> None: ...
