"""The command line."""

import os
import sys

import typer

from anyshard.cli import generate, inspect, plan, quantize

app = typer.Typer(
    help="Any model, any number of ranks, any split: the same answer as one process.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(generate.generate)
app.command()(plan.plan)
app.command()(quantize.quantize)
app.command()(inspect.inspect)


def main() -> None:
    try:
        app(prog_name="anyshard")
    except Exception as error:
        if os.environ.get("ANYSHARD_DEBUG"):
            raise
        is_expected = isinstance(error, (ValueError, OSError, RuntimeError))
        message = error if is_expected else f"{error!r} (set ANYSHARD_DEBUG=1 for the traceback)"
        # Under torchrun every rank has the same error, and each host should say it once.
        if os.environ.get("LOCAL_RANK", "0") == "0":
            print(f"error: {message}", file=sys.stderr)
        sys.exit(1)
