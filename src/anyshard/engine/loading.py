"""Builds one rank's part of an engine."""

import sys
from contextlib import nullcontext
from typing import Any

from torch.distributed.device_mesh import DeviceMesh

from anyshard._kernels import kernel_name
from anyshard.comm import MeshContext, context_of
from anyshard.comm.cores import usable_threads
from anyshard.decoder import PAGE_TOKENS
from anyshard.engine.core import Engine
from anyshard.engine.grammars import Grammars
from anyshard.engine.messages import EngineInfo
from anyshard.engine.ranks import Ranks
from anyshard.engine.runners import NativeRunner, TransformersRunner
from anyshard.engine.scheduler import Limits, Scheduler
from anyshard.engine.settings import Settings
from anyshard.engine.speculation import DraftGuesser, Guesser, NgramGuesser
from anyshard.models.hf.language_model import cached_bytes_per_token, context_length, generation_rules, vocabulary_size
from anyshard.models.hf.native_parts import Unsupported
from anyshard.models.hf.serving import native_decoders
from anyshard.models.io.sources import find_source
from anyshard.models.loading import Loaded, load_model
from anyshard.models.progress import Progress
from anyshard.models.widths import Widths, describe_widths
from anyshard.tensor import ShardedTensor

_DRAFT_BITS = 4
# Outside the native decoder, all logits of a prompt come at once. This many take 1 GiB.
_MOST_LOGITS = 1 << 28


def load_engine(settings: Settings, tokenizer: Any, mesh: DeviceMesh | None, progress: Progress) -> Engine:
    """Every rank calls this. Only the first needs the tokenizer, and goes on to serve; the others follow."""
    context = context_of(mesh) if mesh else None
    loaded = load_model(
        lambda: settings.folder, mesh, settings.widths, settings.shares, settings.dtype, progress=progress
    )
    model, draft = loaded.model, _load_draft(settings, mesh, progress)
    runners = _native_runners(settings, [loaded, draft] if draft else [loaded], context)
    ranks = Ranks(runners or [TransformersRunner(model)], context)

    if runners:
        own_bytes = sum(runner.cache.page_bytes for runner in runners)
        page_bytes = sum(context.all_gather_json(own_bytes)) if context else own_bytes
    else:
        page_bytes = PAGE_TOKENS * cached_bytes_per_token(model)
    if page_bytes > settings.cache_bytes:
        raise ValueError(f"the cache needs {page_bytes:,} bytes at least, and may take {settings.cache_bytes:,}")
    limits = Limits(
        pages=settings.cache_bytes // page_bytes,
        reuses_prefixes=bool(runners) and settings.prefix_reuse,
        chunks_prompts=bool(runners),
        long_after=runners[0].decoders.long_after if runners else sys.maxsize,
    )
    rules, vocabulary = generation_rules(model, tokenizer), vocabulary_size(model.config)
    info = EngineInfo(
        vocabulary=vocabulary,
        context_length=min(context_length(each.model.config) for each in (loaded, draft) if each),
        cache_tokens=limits.pages * PAGE_TOKENS,
        most_scored_tokens=sys.maxsize if runners else _MOST_LOGITS // vocabulary,
        end_tokens=rules.end_tokens,
        weight_bytes=context.all_gather_json(_own_bytes(model)) if context else [_own_bytes(model)],
        kernel=_describe_kernel(loaded),
    )
    guesser = NgramGuesser() if runners and settings.speculation else Guesser()
    if draft:
        cost = draft.stored_bytes / loaded.stored_bytes
        guesser = DraftGuesser(ranks, info.vocabulary, vocabulary_size(draft.model.config), cost)
    grammars = Grammars(tokenizer, vocabulary, rules.end_tokens)
    return Engine(info, ranks, Scheduler(limits), guesser, rules, tokenizer, grammars, batches=bool(runners))


def _load_draft(settings: Settings, mesh: DeviceMesh | None, progress: Progress) -> Loaded | None:
    if settings.draft_model is None:
        return None
    with context_of(mesh).shared_errors() if mesh else nullcontext():
        folder = settings.draft_folder
        assert folder is not None
        widths = Widths() if find_source(folder).quant_format() else Widths(settings.widths.bits or _DRAFT_BITS)
    return load_model(lambda: folder, mesh, widths, settings.shares, None, progress=progress)


def _native_runners(settings: Settings, models: list[Loaded], context: MeshContext | None) -> list[NativeRunner]:
    """One for each model, or none if the native decoder cannot run them."""
    try:
        return [
            NativeRunner(native_decoders(each.model, each.plan, context), settings.cache_bits, usable_threads())
            for each in models
        ]
    except Unsupported as reason:
        if len(models) > 1 or settings.cache_bits != 16:
            wish = "a draft model" if len(models) > 1 else "an 8-bit cache"
            raise ValueError(f"{wish} needs the native decoder, which cannot run the model: {reason}") from None
        return []


def _own_bytes(model: Any) -> int:
    tensors = (*model.parameters(), *model.buffers())
    return sum(each.to_local().nbytes if isinstance(each, ShardedTensor) else each.nbytes for each in tensors)


def _describe_kernel(loaded: Loaded) -> str:
    if loaded.formats:
        return f"{kernel_name()} at {describe_widths(loaded.formats)}"
    return f"torch at {str(loaded.model.dtype).removeprefix('torch.')}"
