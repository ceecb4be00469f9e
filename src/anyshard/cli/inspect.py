"""anyshard inspect"""

from math import prod
from pathlib import Path
from typing import Annotated

import typer

from anyshard.checkpoint.header import dtype_name
from anyshard.checkpoint.manifest import Manifest, Spread
from anyshard.checkpoint.readers import FileReader
from anyshard.cli import display
from anyshard.layout import total


def inspect(
    path: Annotated[Path, typer.Argument(help="A checkpoint file, or a sharded checkpoint's directory.")],
    verify: Annotated[
        bool, typer.Option("--verify", help="Check every byte. The exit status is 1 if one is wrong.")
    ] = False,
) -> None:
    """List a checkpoint's tensors, sizes and layouts."""
    if path.is_dir():
        manifest = Manifest.read(path)
        tensors, readers = manifest.tensors, (manifest.open(path, file) for file in manifest.digests)
    else:
        file = FileReader(path)
        tensors = {name: Spread(entry.dtype, entry.shape, {}) for name, entry in file.header.entries.items()}
        readers = (each for each in [file])
    sizes = {name: prod(each.shape) * each.dtype.itemsize for name, each in tensors.items()}
    rows = [
        (name, dtype_name(t.dtype), str(t.shape), _layout(t), display.size_text(sizes[name]))
        for name, t in tensors.items()
    ]
    out = display.console()
    display.print_table(out, ("tensor", "dtype", "shape", "layout", "size"), rows, left=4)
    out.print(f"{len(tensors)} tensors, {display.size_text(sum(sizes.values()))}")
    done, everything = 0, sum(sizes.values())
    with display.progress_bar(display.console(stderr=True), "verifying") as progress:
        for reader in readers:
            with reader:
                if verify and not reader.header.is_verified:
                    raise ValueError(f"{reader.source} is a plain safetensors file, with no checksums to verify")
                for count in reader.verify() if verify else ():
                    progress(done := done + count, everything)
    if verify:
        out.print("every byte matches its checksum")


def _layout(spread: Spread) -> str:
    cuts = []
    for dim, size in enumerate(spread.shape):
        parts = dict.fromkeys(tuple(box[dim]) for box in spread.pieces.values())
        if any(total(list(part)) != size for part in parts):
            cuts.append(f"dim {dim}: {' + '.join(str(total(list(part))) for part in sorted(parts))}")
    return ", ".join(cuts) or "whole"
