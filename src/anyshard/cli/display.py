"""Progress and tables."""

import math
import re
import sys
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.text import Text

from anyshard._progress import Progress
from anyshard._sizes import size_text

if TYPE_CHECKING:
    from anyshard.hf.summary import Summary
    from anyshard.planning.hardware import Hardware
    from anyshard.planning.search import Choice
    from anyshard.planning.sizes import RankSummary

_SECONDS_BETWEEN_LINES = 30
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def print_table(console: Console, header: Sequence[str], rows: Sequence[Sequence[object]], left: int = 0) -> None:
    """Prints a table whose first `left` columns are text, and the rest numbers."""
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for position, name in enumerate(header):
        table.add_column(name, justify="left" if position < left else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    console.print(table)


class _EscapingConsole(Console):
    """Names and messages may quote any file or prompt."""

    def render_str(self, text: str, *args: Any, **kwargs: Any) -> Text:
        return super().render_str(escaped(text), *args, **kwargs)


def console(*, stderr: bool = False, quiet: bool = False) -> Console:
    result = _EscapingConsole(stderr=stderr, quiet=quiet, markup=False, highlight=False, emoji=False)
    if not result.is_terminal:
        result.width = 1000  # a file or a pipe has no edge to wrap at
    return result


@contextmanager
def plain_warnings(console: Console) -> Iterator[None]:
    """Prints each warning as one line, with no file name or source."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: console.print(f"warning: {message}")
        yield


def escaped(text: str) -> str:
    """Shows control characters, which a terminal would obey."""
    return _CONTROL_CHARACTERS.sub(lambda found: ascii(found[0])[1:-1], text)


def printable(text: str) -> str:
    """A model's text is escaped on a terminal, and goes to a pipe as it is."""
    return escaped(text) if sys.stdout.isatty() else text


def print_summaries(console: Console, summaries: Sequence["RankSummary"], *, with_layers: bool = False) -> None:
    header = ["rank", *(["layers"] if with_layers else []), "heads", "KV heads", "MLP columns", "vocabulary", "weights"]
    rows = []
    for rank, each in enumerate(summaries):
        layers = f"{each.first_layer}-{each.first_layer + each.layers - 1}" if each.layers else "none"
        sizes = each.heads, each.kv_heads, each.mlp_columns, each.vocabulary, size_text(each.weight_bytes)
        rows.append([rank, *([layers] if with_layers else []), *sizes])
    print_table(console, header, rows)


def print_hardware(console: Console, hardware: "Hardware") -> None:
    """The speeds are those of all a host's ranks together, and the link is that to the first host."""
    rows = []
    for index, host in enumerate(hardware.hosts):
        read, compute = map(sum, zip(*host.ranks))
        link = (
            (f"{host.link.latency * 1e3:.2f} ms", f"{host.link.bandwidth * 8 / 1e9:.3g} Gbit/s") if index else ("", "")
        )
        speeds = f"{size_text(round(read))}/s", f"{compute / 1e9:.0f} G/s"
        rows.append([host.name, len(host.ranks), size_text(host.memory), *speeds, *link])
    print_table(console, ("host", "ranks", "memory", "read", "compute", "latency", "bandwidth"), rows, left=1)


def print_choices(console: Console, choices: Mapping[str, "Choice"], chosen: "Choice") -> None:
    from anyshard.planning.costs import BATCH_REQUESTS, PROMPT_TOKENS

    rows = []
    for name, choice in choices.items():
        remarks = ["chosen"] if choice is chosen and not choice.missing_bytes else []
        if choice.missing_bytes:
            remarks.append(f"lacks {size_text(sum(choice.missing_bytes.values()))}")
        ranks = sum(len(stage.ranks) for stage in choice.arrangement)
        rows.append([name, ranks, *(f"{speed:.1f}" for speed in choice.speeds), ", ".join(remarks)])
    loads = "1 request", f"{BATCH_REQUESTS} requests", f"prompt of {PROMPT_TOKENS}"
    print_table(console, ("expected tokens/s", "ranks", *loads, ""), rows, left=1)


def print_blocks(console: Console, summary: "Summary") -> None:
    whole = sum(summary.blocks.values())
    rows = [
        (block.name, block.way, block.detail, block.bits or "float", size_text(nbytes), f"{nbytes / whole:.1%}")
        for block, nbytes in summary.blocks.items()
    ]
    print_table(console, ("block", "split", "", "bits", "size", "share"), rows, left=3)


@contextmanager
def progress_bar(console: Console) -> Iterator[Progress]:
    """Shows the current stage, and the time that is left of it. Without a terminal, it prints a line now and then."""
    if not console.is_terminal:
        yield _ProgressLines(console)
        return
    with ExitStack() as stack:
        bars: list[Any] = []

        def report(stage: str, done: int, whole: int) -> None:
            if not bars:  # a converted model reports nothing, and starts sooner without this import
                from rich.progress import Progress as Bar

                # A long stage has few steps, so its speed is averaged over all of them.
                new = Bar(console=console, transient=True, redirect_stdout=False, speed_estimate_period=math.inf)
                bars.append((stack.enter_context(new), new.add_task("")))
            bar, task = bars[0]
            if stage != bar.tasks[0].description:
                bar.reset(task, total=whole, completed=done, description=stage)
            bar.update(task, completed=done, total=whole)

        yield report


class _ProgressLines:
    """Prints each quarter of a stage, and any step that comes long after the last line."""

    def __init__(self, console: Console) -> None:
        self._console, self._stage = console, ""
        self._quarters = self._first_done = 0
        self._started = self._printed = 0.0

    def __call__(self, stage: str, done: int, whole: int) -> None:
        now = time.monotonic()
        if stage != self._stage:
            self._stage, self._quarters, self._first_done = stage, 0, done
            self._started = self._printed = now
        if 4 * done // whole > self._quarters:
            self._quarters = 4 * done // whole
            percent = 25 * self._quarters
        elif now - self._printed > _SECONDS_BETWEEN_LINES:
            percent = 100 * done // whole
        else:
            return
        self._printed = now
        seconds = round((now - self._started) * (whole - done) / max(1, done - self._first_done))
        self._console.print(f"{stage}: {percent}%" + (f", {timedelta(seconds=seconds)} left" if seconds else ""))
