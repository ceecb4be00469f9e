"""Progress and tables."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import Progress
from rich.table import Table

if TYPE_CHECKING:
    from anyshard.models.summary import RankSummary, Summary


def print_table(console: Console, header: Sequence[str], rows: Sequence[Sequence[object]], left: int = 0) -> None:
    """Prints a table whose first `left` columns are text, and the rest numbers."""
    table = Table(box=None, pad_edge=False)
    for position, name in enumerate(header):
        table.add_column(name, justify="left" if position < left else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    console.print(table)


def console(*, stderr: bool = False, quiet: bool = False) -> Console:
    result = Console(stderr=stderr, quiet=quiet, markup=False, highlight=False, emoji=False)
    if not result.is_terminal:
        result.width = 1000  # a file or a pipe has no edge to wrap at
    return result


@contextmanager
def plain_warnings(console: Console) -> Iterator[None]:
    """Prints each warning as one line, with no file name or source."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: console.print(f"warning: {message}")
        yield


def size_text(nbytes: int) -> str:
    for unit, factor in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if nbytes >= factor:
            return f"{nbytes / factor:.3g} {unit}" if nbytes < 999 * factor else f"{nbytes // factor} {unit}"
    return f"{nbytes} B"


def print_summaries(console: Console, summaries: Sequence["RankSummary"]) -> None:
    rows = [
        (rank, each.heads, each.kv_heads, each.mlp_columns, each.vocabulary, size_text(each.nbytes))
        for rank, each in enumerate(summaries)
    ]
    print_table(console, ("rank", "heads", "KV heads", "MLP columns", "vocabulary", "weights"), rows)


def print_blocks(console: Console, summary: "Summary") -> None:
    whole = sum(summary.blocks.values())
    rows = [
        (block.name, block.way, block.detail, block.bits or "float", size_text(nbytes), f"{nbytes / whole:.1%}")
        for block, nbytes in summary.blocks.items()
    ]
    print_table(console, ("block", "split", "", "bits", "size", "share"), rows, left=3)


@contextmanager
def progress_bar(console: Console, title: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function of the work done and the whole. Without a terminal, it prints each quarter."""
    if console.is_terminal:
        with Progress(console=console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(title, total=None)
            yield lambda done, whole: bar.update(task, completed=done, total=whole)
        return
    quarters = 0

    def report(done: int, whole: int) -> None:
        nonlocal quarters
        if 4 * done // whole > quarters:
            quarters = 4 * done // whole
            console.print(f"{title}: {25 * quarters}%")

    yield report
