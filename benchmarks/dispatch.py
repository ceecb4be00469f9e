"""The cost of an op on a sharded tensor, beside DTensor, on 2 ranks."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import psutil
import torch
from torch.distributed import tensor as dt

import anyshard as ash
from benchmarks.timing import interleaved, print_table, repeat


def measure() -> list[list[str]]:
    mesh = ash.init()
    makers = {
        "anyshard": lambda x: ash.distribute(x, mesh, [ash.Shard(0)], src=None),
        "DTensor": lambda x: dt.distribute_tensor(x, mesh, [dt.Shard(0)], src_data_rank=None),
    }
    table = []

    def compare(title: str, count: int, prepare: Callable[[Any], Callable[[], object]]) -> None:
        seconds = interleaved({name: partial(repeat, prepare(make), count) for name, make in makers.items()}, 21)
        times = [f"{each / count * 1e6:,.1f} µs" for each in seconds.values()]
        table.append([title, *times, f"{seconds['DTensor'] / seconds['anyshard']:.2f}"])

    def cached(make: Any, tracked: bool = False) -> Callable[[], object]:
        a, b = (make(torch.ones(8, 8, requires_grad=tracked)) for _ in range(2))
        return lambda: a + b

    def unseen(make: Any) -> Callable[[], object]:
        inputs = iter([make(torch.ones(rows, 8)) for rows in range(10, 10 + 22 * 20)])
        return lambda: next(inputs).sum(1)

    def split(make: Any) -> Callable[[], object]:
        return partial(make(torch.ones(3072, 4096)).split_with_sizes, [1000, 72, 2000])

    compare("`a + b` on 8x8, cached", 2000, cached)
    compare("The same, with autograd", 2000, partial(cached, tracked=True))
    compare("`x.sum(1)`, on a new shape", 20, unseen)
    compare("`split_with_sizes` of 48 MiB", 3, split)
    return table


def memory() -> str:
    mesh, sizes = ash.init(), []
    for count, shape in enumerate(itertools.product(range(1, 101), range(1, 101), range(1, 11)), 1):
        x = ash.distribute(torch.ones(shape), mesh, [ash.Shard(0)], src=None)
        (x + x).sum(1)
        if count % 20_000 == 0:
            sizes.append(f"{psutil.Process().memory_info().rss / 2**20:.0f}")
    return f"A rank's MiB after each 20,000 of 100,000 distinct shapes: {', '.join(sizes)}."


if __name__ == "__main__":
    print_table(["Op", "anyshard", "DTensor", "Ratio"], ash.launch(measure, ranks=2, timeout=600)[0])
    print(ash.launch(memory, ranks=2, timeout=600)[0])
