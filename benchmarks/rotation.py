"""What column scales and the rotation cost: a rotated 4-bit layer's time over a plain one's, on 2 threads."""

import copy

import torch

import anyshard as ash
from benchmarks.timing import interleaved, print_table

SHAPES = [(4096, 4096), (2048, 2048), (8192, 2048), (2048, 8192), (1536, 576), (576, 1536), (192, 576)]


@torch.inference_mode()
def ratio(n: int, k: int, rows: int) -> float:
    x, count = torch.randn(rows, k), max(1, (1 << (24 if rows > 8 else 27)) // (n * k))
    contenders = {}
    for name, examples in (("plain", None), ("rotated", x)):
        (layer,) = ash.quantize(torch.nn.Sequential(torch.nn.Linear(k, n, bias=False)), example_inputs=examples)
        layers = [copy.deepcopy(layer) for _ in range(count)]
        contenders[name] = lambda layers=layers: [layer(x) for layer in layers]
    seconds = interleaved(contenders, 41)
    return seconds["rotated"] / seconds["plain"]


if __name__ == "__main__":
    torch.set_num_threads(2)
    table = [[rows, *(f"{ratio(n, k, rows):.2f}" for n, k in SHAPES)] for rows in (1, 8, 256)]
    print_table(["Rows", *(f"{n}x{k}" for n, k in SHAPES)], table)
