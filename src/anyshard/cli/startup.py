"""Loads a model for the commands that talk to one, here or under torchrun."""

import io
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING

from rich.console import Console

from anyshard._sizes import parse_size, size_text
from anyshard.cli import display, flags
from anyshard.engine.settings import Settings
from anyshard.system.numa import one_for_each_node, pin_to_node
from anyshard.system.resources import usable_threads

if TYPE_CHECKING:
    from anyshard.chat.prompts import PromptEncoder
    from anyshard.engine.client import Client
    from anyshard.planning.sizes import RankSummary
    from anyshard.transport.groups import RankGroup


def set_threads(count: int) -> None:
    """For this process, which may never import torch."""
    os.environ["OMP_NUM_THREADS"] = str(count)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(count)


def torchrun_ranks() -> int | None:
    return int(os.environ["WORLD_SIZE"]) if "RANK" in os.environ and "WORLD_SIZE" in os.environ else None


def is_first_rank() -> bool:
    return not torchrun_ranks() or os.environ["RANK"] == "0"


def model_flags(
    model: flags.Model,
    ranks: flags.Ranks = None,
    shares: flags.Shares = None,
    split: flags.Split = "auto",
    bits: flags.Bits = None,
    layer_bits: flags.LayerBits = None,
    size: flags.Size = None,
    method: flags.Method = None,
    group_size: flags.GroupSize = None,
    dtype: flags.Dtype = "float32",
    cache_size: flags.CacheSize = "4GB",
    cache_bits: flags.CacheBits = 16,
    prefix_reuse: flags.PrefixReuse = True,
    speculation: flags.Speculation = True,
    draft_model: flags.DraftModel = None,
    revision: flags.Revision = None,
    adapter: flags.Adapter = None,
) -> Settings:
    is_pinned = ranks == "auto" and one_for_each_node()[0] > 1
    count, cores = _count_ranks(ranks)
    return Settings(
        model=model,
        revision=revision,
        adapter=flags.parse_adapter(adapter),
        widths=flags.parse_widths(bits, group_size, layer_bits, size, method),
        shares=flags.parse_shares(shares, count),
        finds_shares=shares == "auto",
        split=split,
        cores=cores,
        is_pinned=is_pinned,
        dtype=dtype,
        cache_bytes=parse_size(cache_size, "--cache-size"),
        cache_bits=cache_bits,
        prefix_reuse=prefix_reuse,
        speculation=speculation,
        draft_model=draft_model,
    )


def _count_ranks(text: str | None) -> tuple[int | None, list[list[int]] | None]:
    """The number of ranks, if it is known, and the cores to pin those that this process starts to."""
    world = torchrun_ranks()
    if text == "auto" and world:
        if threads := pin_to_node(int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))):
            set_threads(threads)
        return world, None
    if text == "auto":
        return one_for_each_node()
    ranks = None if text is None else flags.parse_ranks(text)
    if world and ranks not in (None, world):
        raise ValueError(f"--ranks is {ranks}, but torchrun started {world}")
    return world or ranks, None


def join_ranks(settings: Settings) -> "RankGroup":
    """Those of torchrun, or this process. A model's folder may differ by host, so loading compares its contents."""
    from anyshard.transport.groups import SingleProcess

    set_threads(usable_threads())
    if (torchrun_ranks() or 1) == 1:
        return SingleProcess()
    from importlib.metadata import version

    from anyshard.distributed import context_of, init
    from anyshard.distributed.mesh_group import MeshGroup

    world = MeshGroup(context_of(init()))
    world.require_same("anyshard's version", version("anyshard"))
    paths = {
        "model": None,
        "revision": None,
        "is_pinned": None,
        "adapter": settings.adapter is not None,
        "draft_model": settings.draft_model is not None,
    }
    world.require_same_entries("the command", asdict(settings) | asdict(settings.widths) | paths | {"widths": None})
    return world


@contextmanager
def loaded_model(
    settings: Settings, log: Console, check: Callable[["PromptEncoder"], object]
) -> Iterator["Client | None"]:
    """Gives the model's client. `check` may refuse the input before any weight is read.

    Under torchrun, the ranks other than the first do all their work in here, and get None.
    """
    started, world = time.perf_counter(), join_ranks(settings)
    with world.shared_errors():
        sources = settings.find_sources()  # first, so that the hub answers during the imports
    from anyshard.engine.client import Client
    from anyshard.engine.loading import Loader

    with display.plain_warnings(log):
        loader = Loader(settings, sources, world)
        with world.shared_errors():
            if world.rank == 0:
                loader.encoder().require_tokenizer()
                check(loader.encoder())
        if world.rank > 0:
            loader.follow()
            yield None
            return
        with display.progress_bar(log) as progress:
            client = Client(loader, progress)
        weight_bytes, *others = client.info.weight_bytes
        _print_plan(settings, client, log)
        held = "" if others else f"one rank holds all {size_text(weight_bytes)}, "
        log.print(f"loaded in {time.perf_counter() - started:.1f} s, {held}kernel: {client.info.kernel}")
        if isinstance(sys.stdout, io.TextIOWrapper):  # a model may write what the locale has no code for
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            yield client
        finally:
            client.close()


def summarize_loaded(client: "Client") -> list["RankSummary"]:
    """With the bytes that each rank does hold, which under --size depend on the weights."""
    from anyshard.planning.sizes import summarize_ranks

    summaries = summarize_ranks(client.sizes(), client.info.arrangement, len(client.info.weight_bytes))
    return [each._replace(weight_bytes=nbytes) for each, nbytes in zip(summaries, client.info.weight_bytes)]


def _print_plan(settings: Settings, client: "Client", log: Console) -> None:
    stages = len(client.info.arrangement)
    if len(settings.shares) > 1:
        display.print_summaries(log, summarize_loaded(client), with_layers=stages > 1)
    if speeds := client.info.expected:
        log.print(
            f"split by {'layers' if stages > 1 else 'tensor'}; expected tokens/s: {speeds.one_request:.1f} for one "
            f"request, {speeds.batch:.1f} for many, {speeds.prompt:.1f} for a prompt"
        )
