"""Steps on sharded tensors beside the same work on local ones, on 2 ranks; and the cost of many runs or ranks."""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import functional

import anyshard as ash
from anyshard.checkpoint.manifest import ManifestEntry
from anyshard.checkpoint.selections import from_json, to_json
from anyshard.layout import Indices, Runs, apportion
from benchmarks.timing import interleaved, print_table, repeat

Row = list[str]
MANY_RANKS = 4096


def compare(title: str, ours: Callable[[], object], plain: Callable[[], object], count: int = 1) -> Row:
    seconds = interleaved({"ours": partial(repeat, ours, count), "plain": partial(repeat, plain, count)}, 31)
    return [
        title,
        *(f"{each / count * 1e3:,.2f} ms" for each in seconds.values()),
        f"{seconds['ours'] / seconds['plain']:.2f}",
    ]


def mlp_step(mesh: DeviceMesh, rows: int, width: int) -> Row:
    """Forward and backward through two layers that are split as in Megatron-LM, with shares of 5 and 3."""
    sizes = (width * 5 // 2, width * 3 // 2)
    x = ash.distribute(torch.randn(rows, width), mesh, [ash.Replicate()])
    up = ash.distribute(nn.Linear(width, 4 * width).weight, mesh, [ash.Shard(0, sizes)])
    down = ash.distribute(nn.Linear(4 * width, width).weight, mesh, [ash.Shard(1, sizes)])

    @torch.library.custom_op("benchmarks::add_up", mutates_args=())
    def add_up(addend: Tensor) -> Tensor:
        return ash.all_reduce(addend.clone(), mesh)

    add_up.register_fake(torch.empty_like)
    add_up.register_autograd(lambda _, grad: grad)

    def sharded(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
        return functional.linear(functional.gelu(functional.linear(x, up)), down).square().mean()

    def by_hand(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
        return add_up(functional.linear(functional.gelu(functional.linear(x, up)), down)).square().mean()

    def step(loss: Callable[..., Tensor], x: Tensor, *weights: Tensor) -> None:
        for weight in weights:
            weight.grad = None
        loss(x, *weights).backward()

    torch.compiler.reset()
    local = [each.to_local().detach().clone().requires_grad_(each.requires_grad) for each in (x, up, down)]
    ours = partial(step, torch.compile(sharded, fullgraph=True), x, up, down)
    plain = partial(step, torch.compile(by_hand, fullgraph=True), *local)
    return compare(f"Compiled MLP, {rows} rows of {width}", ours, plain, count=5)


def adamw_step(mesh: DeviceMesh, width: int, option: str) -> Row:
    sharded = [
        ash.distribute(nn.Parameter(torch.randn(width, width)), mesh, [ash.Shard(0)], src=None) for _ in range(300)
    ]
    steps = []
    for parameters in (sharded, [nn.Parameter(each.to_local().detach().clone()) for each in sharded]):
        for parameter in parameters:
            parameter.grad = torch.ones_like(parameter)
        options: dict[str, Any] = {} if option == "default" else {option: True}
        steps.append(torch.optim.AdamW(parameters, **options).step)
    return compare(f"AdamW, {option}, 300 of {width}x{width}", steps[0], steps[1])


def dropout(mesh: DeviceMesh, is_exact: bool) -> Row:
    x = ash.distribute(torch.ones(2048, 1024), mesh, [ash.Shard(0)], src=None)
    with mock.patch.dict(os.environ, ANYSHARD_EXACT_RANDOM=str(int(is_exact))):
        title = "Dropout of 2048x1024" if is_exact else "The same, with `ANYSHARD_EXACT_RANDOM=0`"
        return compare(title, partial(functional.dropout, x), partial(functional.dropout, x.to_local()))


def steps() -> list[Row]:
    mesh = ash.init()
    return [
        *(mlp_step(mesh, rows, width) for rows, width in ((256, 1024), (128, 512), (32, 128))),
        *(adamw_step(mesh, width, option) for width in (512, 64) for option in ("default", "foreach", "fused")),
        *(dropout(mesh, is_exact) for is_exact in (True, False)),
    ]


def interleaved_layout(folder: Path) -> tuple[list[Row], int]:
    mesh = ash.init()
    mixed = ash.distribute(torch.ones(250_000, 4), mesh, [ash.Shard(1, (3, 1))]).view(-1)
    plain = ash.distribute(torch.ones(1_000_000), mesh, [ash.Shard(0, (750_000, 250_000))])
    jobs: dict[str, Callable[[Any, Path], object]] = {
        "`full_tensor()`": lambda x, _: x.full_tensor(),
        "`x[1:] - x[:-1]`": lambda x, _: x[1:] - x[:-1],
        "`save_sharded`": ash.save_sharded,
        "`load_sharded`": lambda x, path: ash.load_sharded(path, into=x),
    }
    rows = [
        compare(title, partial(job, mixed, folder / "a"), partial(job, plain, folder / "b"))
        for title, job in jobs.items()
    ]
    return rows, (folder / "a" / "anyshard.manifest").stat().st_size


def plan_and_check(repeats: int) -> None:
    """Divides a tensor by shares, lists each rank's piece as a manifest does, reads those back and checks them."""
    runs = Runs.from_sizes(apportion(10**6, [1 + rank % 7 / 10 for rank in range(MANY_RANKS)])).tile(repeats)
    listed = {str(rank): to_json([own, Indices.of_slice(0, 4096)]) for rank, own in runs.by_rank().items()}
    ManifestEntry(torch.float32, (runs.size, 4096), {file: from_json(each) for file, each in listed.items()}).check()


if __name__ == "__main__":
    print_table(["Step", "Sharded", "Local", "Times as long"], ash.launch(steps, ranks=2, timeout=1200)[0])
    with tempfile.TemporaryDirectory() as directory:
        table, manifest_bytes = ash.launch(interleaved_layout, Path(directory), ranks=2, timeout=600)[0]
    print_table(["On 4 MB", "In 500,000 runs", "In 2 runs", "Times as long"], table)
    planning = interleaved({"plain": partial(plan_and_check, 1), "interleaved": partial(plan_and_check, 1000)}, 11)
    print(
        f"That manifest has {manifest_bytes:,} bytes. Planning and checking a tensor for {MANY_RANKS:,} ranks takes "
        f"{planning['plain']:.2f} s, or {planning['interleaved']:.2f} s if it is interleaved."
    )
