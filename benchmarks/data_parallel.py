"""All-reduce beside gloo, and a training step beside DDP, on 2 ranks of 1 thread."""

import resource
from collections.abc import Callable
from functools import partial
from itertools import chain, pairwise

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import anyshard as ash
from benchmarks.timing import interleaved, print_table, repeat

WRAPPERS = {
    "anyshard": lambda module: ash.DataParallel(module, ash.init()),
    "DDP": partial(DistributedDataParallel, gradient_as_bucket_view=True),
    "alone": lambda module: module,
}


def linear_layers() -> tuple[nn.Module, Tensor]:
    return nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(16))), torch.randn(32, 1024)


def normalized_layers() -> tuple[nn.Module, Tensor]:
    blocks = ([nn.Linear(1024, 1024), nn.BatchNorm1d(1024), nn.ReLU(), nn.Dropout(0.1)] for _ in range(16))
    return nn.Sequential(*chain.from_iterable(blocks)), torch.randn(32, 1024)


def conv_net() -> tuple[nn.Module, Tensor]:
    layers = []
    for inputs, outputs in pairwise((3, 32, 64, 128, 256)):
        for each in (inputs, outputs):
            layers += [nn.Conv2d(each, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(True), nn.Dropout(0.1)]
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(1024, 10)), torch.randn(32, 3, 32, 32)


def encoder() -> tuple[nn.Module, Tensor]:
    layers = (nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.1, batch_first=True) for _ in range(4))
    return nn.Sequential(*layers), torch.randn(8, 128, 256)


MODELS = {
    "linear layers": linear_layers,
    "the same with batch norm and dropout": normalized_layers,
    "a conv net with both": conv_net,
    "an encoder with dropout": encoder,
}


def trainer(name: str, make: Callable[[], tuple[nn.Module, Tensor]] = linear_layers) -> Callable[[], None]:
    module, x = make()
    model = WRAPPERS[name](module)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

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
    for title, make in MODELS.items():
        steps = {name: partial(repeat, trainer(name, make), 3) for name in WRAPPERS}
        ours, theirs, alone = interleaved(steps, 31).values()
        times = [f"{each / 3 * 1e3:.1f} ms" for each in (ours, theirs, alone)]
        table.append([f"Step of {title} ({times[2]} with no communication)", *times[:2], f"{theirs / ours:.2f}"])
    return table


def peak_mib(name: str) -> float:
    repeat(trainer(name), 10)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


if __name__ == "__main__":
    torch.set_num_threads(2)
    rows = ash.launch(measure, ranks=2, timeout=600)[0]
    ours, theirs = (max(ash.launch(peak_mib, name, ranks=2, timeout=600)) for name in ("anyshard", "DDP"))
    rows.append(["Peak memory of a rank", f"{ours:.0f} MiB", f"{theirs:.0f} MiB", f"{theirs / ours:.2f}"])
    print_table(["Job", "anyshard", "gloo or DDP", "Ratio"], rows)
