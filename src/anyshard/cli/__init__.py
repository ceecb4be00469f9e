"""The command line."""

import atexit
import gc
import os
import signal
import sys
import time
from typing import Annotated

import typer

from anyshard.cli import cache, chat, display, evaluate, generate, inspect, plan, quantize, serve

_INTERRUPTED = 130  # the status that typer gives Ctrl-C

app = typer.Typer(
    help="Any model, any number of ranks, any split: the same answer as one process.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(generate.generate)
app.command()(chat.chat)
app.command()(serve.serve)
app.command()(plan.plan)
app.command()(quantize.quantize)
app.command("eval")(evaluate.evaluate)
app.command()(inspect.inspect)
app.command()(cache.cache)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"anyshard {version('anyshard')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    gc.set_threshold(50_000)  # imports make no garbage, and at 700 much of their time goes to looking for some
    atexit.register(gc.freeze)  # or Python spends most of a second on a last search for garbage
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        app(prog_name="anyshard")
    except SystemExit as ending:
        if ending.code == _INTERRUPTED:
            _say("interrupted")
        if isinstance(ending.__context__, BrokenPipeError):  # as in `| head`, which is no sign of damage
            sys.exit(128 + signal.SIGPIPE)
        raise
    except Exception as error:
        if os.environ.get("ANYSHARD_DEBUG", "") not in ("", "0"):
            raise
        is_expected = isinstance(error, (ValueError, OSError, RuntimeError))
        _say(f"error: {error}" if is_expected else f"error: {error!r} (set ANYSHARD_DEBUG=1 for the traceback)")
        sys.exit(1)


def _say(message: str) -> None:
    # If a host's first rank has the same error, it speaks, and torchrun ends the others while they wait here.
    if os.environ.get("LOCAL_RANK", "0") != "0":
        time.sleep(5)
    print(display.escaped(message), file=sys.stderr)
