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
        x: int,
        codes: int,
        scales: int,
        bias: int,
        out: int,
        /,
    ) -> None: ...
    def fit(
        self,
        n: int,
        k: int,
        bits: int,
        group_blocks: int,
        zero_point: bool,
        weights: int,
        scales: int,
        codes: int,
        /,
    ) -> None: ...
    def encode(
        self,
        n: int,
        k: int,
        bits: int,
        group_blocks: int,
        zero_point: bool,
        weights: int,
        scales: int,
        codes: int,
        /,
    ) -> None: ...

def engines(parallel_for: int, /) -> dict[str, Engine]: ...
