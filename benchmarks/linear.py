"""The quantized layer at every width beside its peers: 2 threads, group 32, through the module.

Each contender's turn runs through several layers, and the others' turns push them out of the cache.
"""

import copy
from functools import partial

import torch

import anyshard as ash
from benchmarks import peers
from benchmarks.timing import interleaved, print_table

SHAPES = [(4096, 4096), (2048, 2048), (8192, 2048), (2048, 8192), (49152, 2048)]
WIDTHS = range(1, 9)
NEAREST = {1: "Q2_K", 2: "Q2_K", 3: "Q3_K", 4: "Q4_0", 5: "Q5_0", 6: "Q6_K", 7: "Q8_0", 8: "Q8_0"}


def ours(bits: int, x: torch.Tensor, n: int, count: int) -> peers.Run:
    model = torch.nn.Sequential(torch.nn.Linear(x.shape[1], n, bias=False))
    (layer,) = ash.quantize(model, bits, peers.GROUP, example_inputs=x[:1])  # rotated, as a loaded model's layers are
    layers = [copy.deepcopy(layer) for _ in range(count)]
    return lambda: [layer(x) for layer in layers]


@torch.inference_mode()
def measure(n: int, k: int, rows: int) -> dict[str, float]:
    """Seconds for one layer, and under "memory" for reading one byte."""
    makers = {str(bits): partial(ours, bits) for bits in WIDTHS}
    makers |= {"int4": peers.torch_int4, "bf16": peers.torch_bf16}
    makers |= {f"onnx{bits}": partial(peers.onnxruntime, bits) for bits in (2, 4, 8)}
    makers |= {kind: partial(peers.Ggml, kind) for kind in (*NEAREST.values(), "Q4_K")}
    x, count, memory = torch.randn(rows, k), max(1, (1 << (24 if rows > 8 else 27)) // (n * k)), torch.ones(1 << 25)
    seconds = interleaved(
        {name: make(x, n, count) for name, make in makers.items()} | {"memory": memory.sum}, 7 if rows > 8 else 21
    )
    return {name: each / (memory.nbytes if name == "memory" else count) for name, each in seconds.items()}


def main() -> None:
    torch.set_num_threads(peers.THREADS)
    for rows in (1, 8, 256):
        results = {shape: measure(*shape, rows) for shape in SHAPES}
        first = results[SHAPES[0]]

        def cell(ratios: list[float]) -> str:
            return f"{ratios[0]:.2f} ({min(ratios[1:]):.2f} to {max(ratios[1:]):.2f})"

        table = []
        for bits in WIDTHS:
            against = [f"onnx{bits}", NEAREST[bits], *["Q4_K", "int4"] * (bits == 4)]
            against = [*against, *[""] * (4 - len(against)), "bf16"]
            ratios = [
                cell([t[name] / t[str(bits)] for t in results.values()]) if name in first else "" for name in against
            ]
            shares = [n * k * (bits + 0.5) / 8 * t["memory"] / t[str(bits)] for (n, k), t in results.items()]
            table.append([bits, f"{first[str(bits)] * 1e3:.2f}", *[cell(shares)] * (rows == 1), *ratios])
        print(
            f"**1 row.** Memory reads at {1e-9 / first['memory']:.0f} GB/s.\n" if rows == 1 else f"**{rows} rows.**\n"
        )
        names = ["onnxruntime", "ggml, nearest", "ggml Q4_K", "torch int4", "torch bf16"]
        print_table(["Bits", "ms", *["Share of bandwidth"] * (rows == 1), *names], table)


if __name__ == "__main__":
    main()
