"""anyshard quantize"""

import signal
from pathlib import Path
from typing import Annotated

import typer

from anyshard._sizes import size_text
from anyshard.cli import display, flags, startup
from anyshard.cli.inputs import read_text_file
from anyshard.spec.widths import Calibration
from anyshard.system.resources import usable_threads


def quantize(
    model: flags.Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="A new or empty folder.")],
    bits: Annotated[
        int | None, typer.Option(min=1, max=8, help="Bits for each weight of the linear layers.  [default: 4]")
    ] = None,
    layer_bits: flags.LayerBits = None,
    size: flags.Size = None,
    method: flags.Method = None,
    group_size: flags.GroupSize = None,
    calibrate: Annotated[
        bool, typer.Option("--calibrate", help="Lose less, and take minutes. If it is stopped, run it again to resume.")
    ] = False,
    text: Annotated[
        Path | None, typer.Option(help="With --calibrate: a text file. By default, the model writes one.")
    ] = None,
    tokens: Annotated[
        int | None, typer.Option(min=1, help=f"With --calibrate: how much text.  [default: {Calibration.tokens}]")
    ] = None,
    revision: flags.Revision = None,
    adapter: flags.Adapter = None,
) -> None:
    """Write a quantized model as a folder that loads on any number of ranks.

    Weights that another tool quantized are kept as they are.
    """
    widths = flags.parse_widths(bits, group_size, layer_bits, size, method)
    adapter_name = flags.parse_adapter(adapter)
    if output.suffix.lower() in (".gguf", ".safetensors"):
        raise ValueError(f"--output is a folder in anyshard's own format, and cannot be a {output.suffix} file")
    calibration, log = None, display.console(stderr=True)
    if calibrate:
        calibration = Calibration(None if text is None else read_text_file(text), tokens or Calibration.tokens)
    elif text or tokens:
        raise ValueError("--text and --tokens need --calibrate")
    startup.set_threads(usable_threads())
    from anyshard.convert.formats.opening import find_model
    from anyshard.quality.quantizing import write_quantized

    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the unfinished folder is removed
    try:
        with display.plain_warnings(log), display.progress_bar(log) as progress:
            write_quantized(find_model(model, revision, adapter_name), widths, output, progress, calibration)
    finally:
        signal.signal(signal.SIGTERM, before)
    log.print(f"wrote {size_text(sum(path.stat().st_size for path in output.iterdir()))} to {output}")
