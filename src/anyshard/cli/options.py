"""Arguments that several commands take."""

from typing import Annotated

import typer

MAX_RANKS = 1024

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A name on the Hugging Face hub, or a folder.")]
Revision = Annotated[str | None, typer.Option(help="A branch, a tag or a commit of a model on the hub.")]
Bits = Annotated[int | None, typer.Option(min=1, max=8, help="Quantize the linear layers to this many bits.")]
GroupSize = Annotated[int, typer.Option(help="With --bits: weights that share a scale, a multiple of 32.")]
Ranks = Annotated[
    int | None, typer.Option(min=1, max=MAX_RANKS, help="Processes to split the model over.  [default: 1]")
]
Shares = Annotated[str | None, typer.Option(metavar="3,1", help="Each rank's part of the work.")]
Dtype = Annotated[str, typer.Option(help="Of activations and float weights: float32, bfloat16 or float16.")]


def parse_shares(text: str | None, ranks: int | None) -> list[float]:
    """One share for each rank. Either option implies the other."""
    if text is None:
        return [1.0] * (ranks or 1)
    try:
        shares = [float(part) for part in text.split(",")]
    except ValueError:
        raise ValueError(f"--shares takes numbers with commas between, such as 3,1, not {text!r}") from None
    if len(shares) > MAX_RANKS:
        raise ValueError(f"--shares has {len(shares)} numbers, and the limit is {MAX_RANKS}")
    if ranks not in (None, len(shares)):
        raise ValueError(f"--shares has {len(shares)} numbers, but there are {ranks} ranks")
    return shares
