"""A 4096x4096 layer at 4 bits, group 32, on 2 threads, beside torch's int4 kernel."""

import copy
from functools import partial

import torch

import anyshard as ash
from anyshard.quant import kernel_name
from benchmarks.timing import interleaved, print_table

SIZE, GROUP = 4096, 32
LAYERS = 64  # 600 MB of weights, so that each is out of cache when its turn comes
TARGETS = {1: 1.1, 256: 2.5}


class TorchInt4(torch.nn.Module):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        codes = torch.randint(16, (SIZE, SIZE), dtype=torch.int32)
        self.packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1)
        self.grid = torch.rand(SIZE // GROUP, SIZE, 2).to(dtype)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.ops.aten._weight_int4pack_mm_for_cpu(x, self.packed, GROUP, self.grid)


def cycle(layers: list[torch.nn.Module], x: torch.Tensor, count: int) -> None:
    for _ in range(count):
        layers.append(layers.pop(0))
        layers[-1](x)


@torch.inference_mode()
def main() -> None:
    torch.set_num_threads(2)
    ours = ash.QuantizedLinear.from_linear(torch.nn.Linear(SIZE, SIZE, bias=False), 4, GROUP)
    # Both take bf16, the only dtype for which torch's kernel is vectorized.
    kinds = {"anyshard": ours, "torch": TorchInt4(torch.bfloat16)}
    stacks = {name: [copy.deepcopy(layer) for _ in range(LAYERS)] for name, layer in kinds.items()}
    table = []
    for rows, target in TARGETS.items():
        x, count = torch.randn(rows, SIZE).bfloat16(), LAYERS if rows == 1 else 4
        seconds = interleaved({name: partial(cycle, stack, x, count) for name, stack in stacks.items()}, 15)
        times = [f"{each / count * 1e3:.2f} ms" for each in seconds.values()]
        table.append([rows, *times, f"{seconds['torch'] / seconds['anyshard']:.2f}x", f"{target}x"])
    print(f"kernel: {kernel_name()}")
    print_table(["Rows", "anyshard", "torch int4", "Ratio", "Target"], table)


if __name__ == "__main__":
    main()
