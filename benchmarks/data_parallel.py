"""All-reduce beside gloo, and a training step beside DDP, on 2 ranks of 1 thread."""

import resource
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import anyshard as ash
from benchmarks.timing import interleaved, print_table, repeat

WRAPPERS = {
    "anyshard": lambda module: ash.DataParallel(module, ash.init()),
    "DDP": partial(DistributedDataParallel, gradient_as_bucket_view=True),
    "alone": lambda module: module,
}


def trainer(name: str) -> Callable[[], None]:
    model = WRAPPERS[name](nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(16))))
    optimizer, x = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(32, 1024)

    def step() -> None:
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def measure() -> list[list[str]]:
    mesh, table = ash.init(), []
    for title, size, count in (("4 KiB", 1 << 10, 200), ("64 MiB", 1 << 24, 1)):
        x = torch.zeros(size)
        sums = {"anyshard": partial(ash.all_reduce, x, mesh), "gloo": partial(dist.all_reduce, x)}
        ours, theirs = interleaved({name: partial(repeat, each, count) for name, each in sums.items()}, 21).values()
        times = [f"{each / count * 1e6:,.1f} µs" for each in (ours, theirs)]
        table.append([f"All-reduce of {title}", *times, f"{theirs / ours:.1f}"])
    ours, theirs, alone = interleaved({name: partial(repeat, trainer(name), 3) for name in WRAPPERS}, 15).values()
    times = [f"{each / 3 * 1e3:.1f} ms" for each in (ours, theirs, alone)]
    return [*table, [f"Training step ({times[2]} with no communication)", *times[:2], f"{theirs / ours:.2f}"]]


def peak_mib(name: str) -> float:
    repeat(trainer(name), 10)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


if __name__ == "__main__":
    torch.set_num_threads(2)
    rows = ash.launch(measure, ranks=2, timeout=600)[0]
    ours, theirs = (max(ash.launch(peak_mib, name, ranks=2, timeout=600)) for name in ("anyshard", "DDP"))
    rows.append(["Peak memory of a rank", f"{ours:.0f} MiB", f"{theirs:.0f} MiB", f"{theirs / ours:.2f}"])
    print_table(["Job", "anyshard", "gloo or DDP", "Ratio"], rows)
