"""anyshard inspect"""

from pathlib import Path
from typing import Annotated

import typer


def inspect(
    path: Annotated[
        Path,
        typer.Argument(help="A checkpoint, the folder of a model or of an adapter, a GGUF file, or repository:Q4_K_M."),
    ],
    verify: Annotated[
        bool, typer.Option("--verify", help="Check every byte. The exit status is 1 if one is wrong.")
    ] = False,
) -> None:
    """List a checkpoint's tensors, sizes and layouts."""
    from anyshard.cli.inspecting import list_tensors

    list_tensors(path, verify)
