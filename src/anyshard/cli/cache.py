"""anyshard cache"""

import shutil
from datetime import datetime
from typing import Annotated

import typer

from anyshard._sizes import size_text
from anyshard.cli import display


def cache(clear: Annotated[bool, typer.Option("--clear", help="Delete them. Running models go on.")] = False) -> None:
    """List the converted models in the cache. ANYSHARD_CACHE names its folder, and ANYSHARD_CACHE_LIMIT its size."""
    from anyshard.store.conversion_cache import cache_folder, cache_limit, list_entries, remove_unfinished

    remove_unfinished()
    out, entries = display.console(), list_entries()
    models = f"{len(entries)} model(s), {size_text(sum(each.nbytes for each in entries))}"
    if clear:
        for entry in entries:
            shutil.rmtree(entry.path)
        out.print(f"deleted {models}, from {cache_folder()}")
        return
    rows = [(x.label, f"{datetime.fromtimestamp(x.last_used):%Y-%m-%d %H:%M}", size_text(x.nbytes)) for x in entries]
    if rows:
        display.print_table(out, ("model", "last used", "size"), rows[::-1], left=2)
    out.print(f"{models} of at most {size_text(cache_limit())}, in {cache_folder()}")
