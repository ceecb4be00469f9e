"""anyshard quantize"""

import signal
from pathlib import Path
from typing import Annotated

import torch
import typer

from anyshard.cli import display, options
from anyshard.comm.cores import usable_threads
from anyshard.quant import QuantFormat


def quantize(
    model: options.Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="A new or empty folder.")],
    bits: Annotated[int, typer.Option(min=1, max=8, help="Bits for each weight of the linear layers.")] = 4,
    group_size: options.GroupSize = 32,
    revision: options.Revision = None,
) -> None:
    """Write a quantized model as a folder that loads on any number of ranks."""
    quant_format, log = QuantFormat.unsized(bits, group_size), display.console(stderr=True)
    from anyshard.models.io.folder import ModelFolder
    from anyshard.models.io.save_quantized import write_quantized

    torch.set_num_threads(usable_threads())
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the unfinished folder is removed
    try:
        with display.plain_warnings(log), display.progress_bar(log, "quantizing") as progress:
            write_quantized(ModelFolder(model, revision), quant_format, output, progress)
    finally:
        signal.signal(signal.SIGTERM, before)
    log.print(f"wrote {display.size_text(sum(path.stat().st_size for path in output.iterdir()))} to {output}")
