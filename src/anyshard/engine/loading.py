"""Builds the engine on the first rank, and the loop that each other rank runs for it."""

import sys
from collections.abc import Callable
from typing import Any

from torch.distributed.device_mesh import DeviceMesh

from anyshard._kernels import kernel_name
from anyshard._progress import Progress, no_progress
from anyshard.chat.detokenizer import Vocabulary
from anyshard.chat.grammars import Grammars
from anyshard.decoder import PAGE_TOKENS
from anyshard.distributed import MeshContext, context_of
from anyshard.engine.commands import EngineInfo
from anyshard.engine.core import Engine
from anyshard.engine.parts import Connections, Part, connect, load_part
from anyshard.engine.pipeline import Neighbours, Pipeline, relay
from anyshard.engine.ranks import Ranks
from anyshard.engine.runners import NativeRunner
from anyshard.engine.scheduler import Limits, Scheduler
from anyshard.engine.settings import Settings
from anyshard.engine.speculation import DraftGuesser, Guesser, NgramGuesser
from anyshard.hf.continuation import can_prefill_in_chunks
from anyshard.hf.pretrained import Loaded
from anyshard.models.language_model import cached_bytes_per_token, context_length, generation_rules, vocabulary_size
from anyshard.models.widths import describe_widths
from anyshard.planning.arrangement import Arrangement, working_ranks
from anyshard.tensor import ShardedTensor

# Where a prompt is not read in chunks, all its logits come at once. This many take 1 GiB.
_MOST_LOGITS = 1 << 28


def load_engine(settings: Settings, tokenizer: Any, mesh: DeviceMesh | None, progress: Progress) -> Engine:
    """The first rank calls this, while any others call `load_follower`."""
    world = context_of(mesh) if mesh else None
    (arrangement, expected, _), part = load_part(settings, world, progress)
    assert part is not None
    weight_bytes, page_bytes = _count_bytes(settings, part, world)
    connections = connect(arrangement, world, part)

    model, draft, runner = part.model.model, part.draft, part.runners[0]
    is_native = isinstance(runner, NativeRunner)
    limits = Limits(
        pages=settings.cache_bytes // page_bytes,
        reuses_prefixes=is_native and settings.prefix_reuse,
        batches=is_native,
        chunks_prompts=is_native or can_prefill_in_chunks(model),
        stages=len(arrangement),
        long_after=runner.decoders.long_after if isinstance(runner, NativeRunner) else sys.maxsize,
    )
    rules, vocabulary = generation_rules(model, tokenizer), vocabulary_size(model.config)
    info = EngineInfo(
        vocabulary=vocabulary,
        context_length=min(context_length(each.model.config) for each in (part.model, draft) if each),
        cache_tokens=limits.pages * PAGE_TOKENS,
        most_scored_tokens=sys.maxsize if limits.chunks_prompts else _MOST_LOGITS // vocabulary,
        end_tokens=rules.end_tokens,
        weight_bytes=weight_bytes,
        kernel=_describe_kernel(part.model),
        arrangement=arrangement,
        expected=expected,
    )
    ranks = Ranks(part.runners, part.context)
    guesser = NgramGuesser() if is_native and settings.speculation else Guesser()
    if draft:
        cost = draft.stored_bytes / part.model.stored_bytes
        guesser = DraftGuesser(ranks, info.vocabulary, vocabulary_size(draft.model.config), cost)
    spare_ranks = [end for rank, end in connections.senders.items() if rank not in working_ranks(arrangement)]
    pipeline = Pipeline(ranks, len(arrangement), _neighbours(arrangement, connections), spare_ranks)
    decoding = None if tokenizer is None else Vocabulary(tokenizer)
    grammars = Grammars(tokenizer, vocabulary, rules.end_tokens)
    return Engine(info, pipeline, connections.watch, Scheduler(limits), guesser, rules, decoding, grammars)


def load_follower(settings: Settings, mesh: DeviceMesh) -> Callable[[], None]:
    """Returns a function that does this rank's work until the engine stops."""
    world = context_of(mesh)
    (arrangement, _, _), part = load_part(settings, world, no_progress)
    _count_bytes(settings, part, world)
    connections = connect(arrangement, world, part)

    def work() -> None:
        with connections.watch.keeping():
            if part is None:
                connections.receivers[0].receive(timeout=None)
            elif neighbours := _neighbours(arrangement, connections):
                relay(Ranks(part.runners, part.context), neighbours)
            else:
                Ranks(part.runners, part.context).follow()

    return work


def _neighbours(arrangement: Arrangement, connections: Connections) -> Neighbours | None:
    """Only the first rank of one of several stages has any."""
    following = [end for rank, end in connections.senders.items() if rank in working_ranks(arrangement)]
    if not following:
        return None
    (previous,) = connections.receivers.values()
    return Neighbours(previous, following[0])


def _count_bytes(settings: Settings, part: Part | None, world: MeshContext | None) -> tuple[list[int], int]:
    """Each rank's bytes of weights, and the bytes of a page on all ranks. Every rank calls this."""
    own = (_weight_bytes(part.model.model), _page_bytes(part, world)) if part else (0, 0)
    weight_bytes, page_bytes = zip(*(world.all_gather_json(own) if world else [own]))
    if (least := sum(page_bytes)) > settings.cache_bytes:
        raise ValueError(f"the cache needs {least:,} bytes at least, and may take {settings.cache_bytes:,}")
    return list(weight_bytes), least


def _weight_bytes(model: Any) -> int:
    tensors = (*model.parameters(), *model.buffers())
    return sum(each.to_local().nbytes if isinstance(each, ShardedTensor) else each.nbytes for each in tensors)


def _page_bytes(part: Part, world: MeshContext | None) -> int:
    if native := [runner for runner in part.runners if isinstance(runner, NativeRunner)]:
        return sum(runner.cache.page_bytes for runner in native)
    # This estimate is for the whole model, so one rank gives it.
    return 0 if world and world.rank > 0 else PAGE_TOKENS * cached_bytes_per_token(part.model.model)


def _describe_kernel(loaded: Loaded) -> str:
    if loaded.formats:
        return f"{kernel_name()} at {describe_widths(loaded.formats)}"
    return f"torch at {str(loaded.model.dtype).removeprefix('torch.')}"
