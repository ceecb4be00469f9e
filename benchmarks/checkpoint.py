"""Saving and loading 1 GiB on tmpfs, with checksums on, beside other formats.

python -m benchmarks.checkpoint [DIRECTORY]    it needs 4 GiB free, and is /dev/shm by default
"""

import io
import re
import socket
import sys
import tempfile
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed import tensor as dt
from torch.distributed._serialization import _streaming_load, _streaming_save

import anyshard as ash
from benchmarks.timing import interleaved, print_table


def gibibyte() -> dict[str, torch.Tensor]:
    return {f"layer{i}": torch.rand(2048, 2048) for i in range(64)}


def row(title: str, contenders: dict[str, Callable[[], object]]) -> list[str]:
    """The first contender is anyshard, and it is compared with the fastest of the rest."""
    ours, *others = interleaved(contenders, 15).items()
    name, theirs = min(others, key=lambda named: named[1])
    return [title, f"{ours[1]:.2f} s", f"{theirs:.2f} s, {name}", f"{theirs / ours[1]:.2f}"]


def over_a_socket(state: Any, save: Any, load: Any) -> None:
    left, right = socket.socketpair()
    with left, right, left.makefile("wb") as sink, right.makefile("rb") as source:
        sender = threading.Thread(target=lambda: (save(state, sink), sink.flush()))
        sender.start()
        load(source)
        sender.join()


def send_bytes(state: Any, sink: Any) -> None:
    for tensor in state.values():
        sink.write(tensor.numpy())


def receive_bytes(state: Any, source: Any) -> None:
    for tensor in state.values():
        source.readinto(tensor.numpy())


def single_files(folder: Path) -> list[list[str]]:
    state, ours, plain, zipped = gibibyte(), *(folder / name for name in ("ours", "plain", "zipped"))
    torch.save(state, zipped)
    spare = gibibyte()
    rows = [
        row("Save", {
            "": partial(ash.save, state, ours),
            "safetensors": partial(safetensors.torch.save_file, state, plain),
        }),
        row("Load into owned memory", {
            "": partial(ash.load, ours),
            "torch.load": partial(torch.load, zipped),
            "safetensors": lambda: {name: x.clone() for name, x in safetensors.torch.load_file(plain).items()},
        }),
        row("Over a socket", {
            "": partial(over_a_socket, state, ash.save, ash.load),
            "torch's streaming": partial(over_a_socket, state, _streaming_save, _streaming_load),
        }),
        row("The same, into existing tensors", {
            "": partial(over_a_socket, state, ash.save, partial(ash.load, into=spare)),
            "the bare bytes": partial(over_a_socket, state, send_bytes, partial(receive_bytes, spare)),
        }),
    ]  # fmt: skip
    for path in (ours, plain, zipped):
        path.unlink()
    return rows


def sharded(folder: Path) -> list[list[str]]:
    mesh, dense, ours, theirs = ash.init(), gibibyte(), folder / "sharded", folder / "dcp"
    mine = [{name: ash.distribute(x, mesh, [ash.Shard(dim)], src=None) for name, x in dense.items()} for dim in (0, 1)]
    peer = [
        {name: dt.distribute_tensor(x, mesh, [dt.Shard(dim)], src_data_rank=None) for name, x in dense.items()}
        for dim in (0, 1)
    ]
    return [
        row(
            "Sharded save on 2 ranks",
            {"": partial(ash.save_sharded, mine[0], ours), "DCP": partial(dcp.save, peer[0], checkpoint_id=theirs)},
        ),
        row(
            "Load, from rows to columns",
            {"": partial(ash.load_sharded, ours, mine[1]), "DCP": partial(dcp.load, peer[1], checkpoint_id=theirs)},
        ),
    ]


def background(folder: Path) -> str:
    """The stall is the time until the call returns. The writing then takes cores from whatever runs meanwhile."""
    mesh, place = ash.init(), folder / "sharded"
    state = {name: ash.distribute(x, mesh, [ash.Shard(0)], src=None) for name, x in gibibyte().items()}
    under_way = []
    blocking, stall, rest = interleaved(
        {
            "blocking": partial(ash.save_sharded, state, place),
            "stall": lambda: under_way.append(ash.save_sharded(state, place, background=True)),
            "rest": lambda: under_way.pop().result(),
        },
        15,
    ).values()
    return (
        f"a blocking save takes {blocking:.2f} s. One in the background stalls for {stall:.2f} s, which is "
        f"{stall / blocking:.2f} of that, and ends {rest:.2f} s later."
    )


def extra_memory(path: Path) -> str:
    def mebibytes(field: str) -> float:
        return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024

    state, peaks = {name: x.T if name < "layer4" else x for name, x in gibibyte().items()}, []
    for step, kept in (
        (partial(ash.save, state, path), 0),
        (partial(ash.load, path, state), 0),
        (partial(ash.load, path), 1024),
    ):
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = mebibytes("VmRSS")
        step()
        peaks.append(max(0, mebibytes("VmHWM") - before - kept))
    path.unlink()
    return "Beyond the tensors: save {:.0f} MiB, load in place {:.0f} MiB, load {:.0f} MiB.".format(*peaks)


def scaling() -> str:
    def round_trip(state: Any) -> None:
        ash.save(state, stream := io.BytesIO())
        stream.seek(0)
        ash.load(stream)

    states = {str(count): {f"t{i}": torch.ones(4) for i in range(count)} for count in (10_000, 100_000)}
    few, many = interleaved({name: partial(round_trip, state) for name, state in states.items()}, 3).values()
    return f"A round trip of 100,000 small tensors takes {many:.1f} s, or {many / few:.1f} times as long as 10,000."


if __name__ == "__main__":
    torch.set_num_threads(2)
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else "/dev/shm") as name:
        memory = ash.launch(extra_memory, Path(name, "file"), ranks=1, timeout=600)[0]
        rows = single_files(Path(name)) + ash.launch(sharded, Path(name), ranks=2, timeout=600)[0]
        stalls = ["On tmpfs, " + ash.launch(background, Path(name), ranks=2, timeout=600)[0]]
    with tempfile.TemporaryDirectory(dir="build") as name:
        stalls.append("On a disk, " + ash.launch(background, Path(name), ranks=2, timeout=600)[0])
    print_table(["Job", "anyshard", "The fastest peer", "Ratio"], rows)
    print(*stalls, memory, scaling(), sep="\n")
