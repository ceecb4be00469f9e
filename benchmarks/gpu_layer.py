"""The quantized layer on a GPU, in the default format, beside bfloat16 and torch's int4 in groups of 128.

A turn runs through copies of the layer that together are far larger than the GPU's cache.
"""

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import anyshard as ash
from anyshard.spec.widths import Widths
from benchmarks.timing import interleaved, print_table

GROUP = 128
# Outputs, inputs and bits.
LAYERS = [(8192, 8192, 4), (4096, 4096, 4), (14336, 4096, 4), (4096, 14336, 4), (1024, 4096, 4)]
LAYERS += [(8192, 8192, bits) for bits in (2, 3, 6, 8)]
ROWS = (1, 16, 64, 512, 4096)
_WEIGHTS_A_TURN = 1 << 30
Layer = Callable[[Tensor], Tensor]


def ours(n: int, k: int, bits: int, count: int) -> list[Layer]:
    method = Widths(bits).format_at(bits).scheme
    layer = ash.QuantizedLinear.from_linear(nn.Linear(k, n, False, "cuda"), bits, method=method)
    return [copy.deepcopy(layer) for _ in range(count)]


def torch_bf16(n: int, k: int, count: int) -> list[Layer]:
    return [nn.Linear(k, n, False, "cuda", torch.bfloat16) for _ in range(count)]


def torch_int4(n: int, k: int, count: int) -> list[Layer]:
    def layer() -> Layer:
        codes = torch.randint(256, (n, k // 2), dtype=torch.uint8, device="cuda")
        packed = torch.ops.aten._convert_weight_to_int4pack(codes, 8)
        grid = torch.rand(k // GROUP, n, 2, dtype=torch.bfloat16, device="cuda")
        return lambda x: torch._weight_int4pack_mm(x, packed, GROUP, grid)

    return [layer() for _ in range(count)]


def as_graph(run: Callable[[], object]) -> Callable[[], None]:
    """A function that replays the GPU's work in `run`, with none of the CPU's."""
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run()
    return graph.replay


def to_its_end(run: Callable[[], object]) -> Callable[[], object]:
    return lambda: (run(), torch.cuda.synchronize())


def call_each(layers: list[Layer], x: Tensor) -> None:
    for layer in layers:
        layer(x)


def measure(contenders: dict[str, list[Layer]], rows: int, k: int) -> list[str]:
    """Our microseconds and each peer's ratio, first in a CUDA graph and then in eager mode."""
    x = torch.randn(rows, k, dtype=torch.bfloat16, device="cuda")
    calls = 64 if rows <= 64 else 16 if rows <= 512 else 4
    turns = {name: (layers * calls)[: max(calls, len(layers) * (rows <= 64))] for name, layers in contenders.items()}
    eager = {name: partial(call_each, layers, x) for name, layers in turns.items()}
    cells = []
    for runs in {name: as_graph(run) for name, run in eager.items()}, eager:
        seconds = interleaved({name: to_its_end(run) for name, run in runs.items()}, 7 if rows <= 512 else 3)
        ratios = [f"{seconds[name] / seconds['ours']:.2f}" if name in seconds else "" for name in ("bf16", "int4")]
        cells += [f"{seconds['ours'] / len(turns['ours']) * 1e6:.1f}", *ratios]
    return cells


@torch.no_grad()
def main() -> None:
    table = []
    for n, k, bits in LAYERS:
        count = _WEIGHTS_A_TURN // (n * k)
        contenders = {"ours": ours(n, k, bits, count), "bf16": torch_bf16(n, k, count)}
        if bits == 4:
            contenders["int4"] = torch_int4(n, k, count)
        for rows in ROWS if (n, k, bits) == LAYERS[0] else (1, 16, 512):
            table.append([f"{n} x {k}", bits, rows, *measure(contenders, rows, k)])
    peers = ["To bf16", "To int4"]
    print_table(["Outputs x inputs", "Bits", "Rows", "µs in a graph", *peers, "µs eager", *peers], table)


if __name__ == "__main__":
    main()
