"""anyshard quantize"""

import signal
from pathlib import Path
from typing import Annotated

import torch
import typer

from anyshard._sizes import size_text
from anyshard.cli import display, options
from anyshard.cli.prompts import read_text_file
from anyshard.comm.cores import usable_threads
from anyshard.models.widths import Calibration


def quantize(
    model: options.Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="A new or empty folder.")],
    bits: Annotated[
        int | None, typer.Option(min=1, max=8, help="Bits for each weight of the linear layers.  [default: 4]")
    ] = None,
    layer_bits: options.LayerBits = None,
    size: options.Size = None,
    group_size: options.GroupSize = None,
    calibrate: Annotated[
        bool, typer.Option("--calibrate", help="Lose less, and take minutes. If it is stopped, run it again to resume.")
    ] = False,
    text: Annotated[
        Path | None, typer.Option(help="With --calibrate: a text file. By default, the model writes one.")
    ] = None,
    tokens: Annotated[
        int | None, typer.Option(min=1, help=f"With --calibrate: how much text.  [default: {Calibration.tokens}]")
    ] = None,
    revision: options.Revision = None,
    adapter: options.Adapter = None,
) -> None:
    """Write a quantized model as a folder that loads on any number of ranks.

    Weights that another tool quantized are kept as they are.
    """
    widths = options.parse_widths(bits, group_size, layer_bits, size)
    adapter_name = options.parse_adapter(adapter)
    if output.suffix.lower() in (".gguf", ".safetensors"):
        raise ValueError(f"--output is a folder in anyshard's own format, and cannot be a {output.suffix} file")
    calibration, log = None, display.console(stderr=True)
    if calibrate:
        calibration = Calibration(None if text is None else read_text_file(text), tokens or Calibration.tokens)
    elif text or tokens:
        raise ValueError("--text and --tokens need --calibrate")
    import transformers

    from anyshard.models.converting import write_quantized
    from anyshard.models.io.finding import find_model

    transformers.logging.set_verbosity_error()
    torch.set_num_threads(usable_threads())
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the unfinished folder is removed
    try:
        with display.plain_warnings(log), display.progress_bar(log) as progress:
            write_quantized(find_model(model, revision, adapter_name), widths, output, progress, calibration)
    finally:
        signal.signal(signal.SIGTERM, before)
    log.print(f"wrote {size_text(sum(path.stat().st_size for path in output.iterdir()))} to {output}")
