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
