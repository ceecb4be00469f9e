"""Loads a model for the commands that talk to one, here or under torchrun."""

import io
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from typing import TYPE_CHECKING

import torch
from rich.console import Console

from anyshard.cli import display, options
from anyshard.comm import context_of, init
from anyshard.comm.cores import usable_threads
from anyshard.engine.settings import Settings

if TYPE_CHECKING:
    from anyshard.engine.client import Client
    from anyshard.engine.prompts import PromptEncoder
    from anyshard.models.summary import RankSummary


def torchrun_ranks() -> int | None:
    return int(os.environ["WORLD_SIZE"]) if "RANK" in os.environ and "WORLD_SIZE" in os.environ else None


def is_first_rank() -> bool:
    return not torchrun_ranks() or os.environ["RANK"] == "0"


def model_flags(
    model: options.Model,
    ranks: options.Ranks = None,
    shares: options.Shares = None,
    bits: options.Bits = None,
    layer_bits: options.LayerBits = None,
    size: options.Size = None,
    group_size: options.GroupSize = None,
    dtype: options.Dtype = "float32",
    cache_size: options.CacheSize = "4GB",
    cache_bits: options.CacheBits = 16,
    speculation: options.Speculation = True,
    draft_model: options.DraftModel = None,
    revision: options.Revision = None,
) -> Settings:
    world = torchrun_ranks()
    if world and ranks not in (None, world):
        raise ValueError(f"--ranks is {ranks}, but torchrun started {world}")
    return Settings(
        model=model,
        revision=revision,
        widths=options.parse_widths(bits, group_size, layer_bits, size),
        shares=options.parse_shares(shares, world or ranks),
        dtype=dtype,
        cache_bytes=options.parse_size(cache_size, "--cache-size"),
        cache_bits=cache_bits,
        speculation=speculation,
        draft_model=draft_model,
    )


@contextmanager
def loaded_model(
    settings: Settings, log: Console, check: Callable[["PromptEncoder"], object]
) -> Iterator["Client | None"]:
    """Gives the model's client. `check` may refuse the input before any weight is read.

    Under torchrun, the ranks other than the first do all their work in here, and get None.
    """
    import transformers

    from anyshard.engine.client import Client, encoder_for
    from anyshard.engine.hosts import follow

    transformers.logging.set_verbosity_error()
    torch.set_num_threads(usable_threads())
    mesh = init() if (torchrun_ranks() or 1) > 1 else None
    context = context_of(mesh) if mesh else None
    if context:  # a model's folder may differ from host to host, so its contents are compared instead
        paths = {"model": None, "revision": None, "draft_model": settings.draft_model is not None}
        context.require_same_entries(
            "the command", asdict(settings) | asdict(settings.widths) | paths | {"widths": None}
        )
    is_first = is_first_rank()
    with display.plain_warnings(log):
        with context.shared_errors() if context else nullcontext():
            if is_first:
                encoder = encoder_for(settings)
                encoder.require_tokenizer()
                check(encoder)
                _print_plan(settings, log)
        if mesh and not is_first:
            transformers.logging.disable_progress_bar()
            follow(settings, mesh)
            yield None
            return
        started = time.perf_counter()
        with display.progress_bar(log) as progress:
            client = Client(settings, encoder, mesh, progress)
        weight_bytes, *others = client.info.weight_bytes
        held = "" if others else f"one rank holds all {display.size_text(weight_bytes)}, "
        log.print(f"loaded in {time.perf_counter() - started:.1f} s, {held}kernel: {client.info.kernel}")
        if isinstance(sys.stdout, io.TextIOWrapper):  # a model may write what the locale has no code for
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            yield client
        finally:
            client.close()


def summarize_ranks(settings: Settings) -> list["RankSummary"]:
    from anyshard.models.summary import summarize

    return summarize(settings.folder, settings.shares, settings.widths, str(settings.dtype), reads_weights=True).ranks


def _print_plan(settings: Settings, log: Console) -> None:
    if len(settings.shares) > 1 and settings.widths.size is None:  # what a size gives each rank depends on the weights
        display.print_summaries(log, summarize_ranks(settings))
