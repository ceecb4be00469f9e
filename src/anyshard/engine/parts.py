"""Loads one rank's part of an engine's model, and connects the rank to the others."""

import warnings
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from anyshard._progress import Progress
from anyshard.convert.formats.sources import find_source
from anyshard.distributed import MeshContext, subcontext
from anyshard.distributed.links import Receiver, Sender, open_links
from anyshard.distributed.watch import Watch
from anyshard.engine.runners import NativeRunner, Runner, TransformersRunner
from anyshard.engine.settings import Settings
from anyshard.hf.native_parts import Unsupported
from anyshard.hf.pipeline.stage_forward import StageForward
from anyshard.hf.pipeline.stages import StageCut
from anyshard.hf.pretrained import Loaded, load_model, open_model, read_model
from anyshard.hf.serving import native_decoders
from anyshard.models.widths import Widths
from anyshard.planning.arrangement import Arrangement, Stage, working_ranks
from anyshard.planning.choosing import Decision, Planner, decide
from anyshard.system.resources import usable_threads

_DRAFT_BITS = 4


class Part(NamedTuple):
    """What a rank with work holds."""

    context: MeshContext | None  # of its stage, unless it is alone in that
    model: Loaded
    draft: Loaded | None  # the first stage has all of it
    runners: list[Runner]


class Connections(NamedTuple):
    """A rank's links, by the rank at their other end, and its watch for lost ranks."""

    senders: dict[int, Sender]
    receivers: dict[int, Receiver]
    watch: Watch


def load_part(settings: Settings, world: MeshContext | None, progress: Progress) -> tuple[Decision, Part | None]:
    """Every rank calls this. One that has no work gets no part."""
    with open_model(
        lambda: settings.folder, world, settings.widths, settings.shares, settings.dtype, progress=progress
    ) as opened:
        planner = Planner(opened.skeleton, {name: each.format for name, each in opened.recipes.items()}, settings.wish)
        decision = decide(planner, world)
        if decision.shortage and settings.finds_shares:
            raise ValueError(decision.shortage)
        if decision.shortage:
            warnings.warn(decision.shortage, stacklevel=1)
        stage, context, working = _join(decision.arrangement, world)
        with _shared_errors(world):
            if stage is None:
                return decision, None
            cut = planner.cut(stage)
            # A stage that fails must not leave the others waiting for it in a later collective.
            with _shared_errors(working):
                model = read_model(opened, context, stage.shares, progress, cut)
                draft = _load_draft(settings, context, stage, progress) if stage.ranks[0] == 0 else None
            return decision, Part(context, model, draft, _runners(settings, model, draft, cut, context, working))


def _shared_errors(context: MeshContext | None) -> AbstractContextManager[None]:
    return context.shared_errors() if context else nullcontext()


def _join(
    arrangement: Arrangement, world: MeshContext | None
) -> tuple[Stage | None, MeshContext | None, MeshContext | None]:
    """Returns this rank's stage, the context of that, and the context of all stages. One rank needs none."""
    if world is None:
        return arrangement[0], None, None
    own, context = None, None
    for stage in arrangement:
        joined = subcontext(world, stage.ranks) if len(stage.ranks) > 1 else None
        if world.rank in stage.ranks:
            own, context = stage, joined
    return own, context, context if len(arrangement) == 1 else subcontext(world, working_ranks(arrangement))


def _load_draft(settings: Settings, context: MeshContext | None, stage: Stage, progress: Progress) -> Loaded | None:
    if settings.draft_model is None:
        return None
    with _shared_errors(context):
        folder = settings.draft_folder
        assert folder is not None
        widths = Widths() if find_source(folder).quant_format() else Widths(settings.widths.bits or _DRAFT_BITS)
    return load_model(lambda: folder, context.mesh if context else None, widths, stage.shares, None, progress=progress)


def _runners(
    settings: Settings,
    model: Loaded,
    draft: Loaded | None,
    cut: StageCut | None,
    context: MeshContext | None,
    working: MeshContext | None,
) -> list[Runner]:
    try:
        decoders = [native_decoders(model.model, model.plan, context, working)]
        if draft:
            decoders.append(native_decoders(draft.model, draft.plan, context))
    except Unsupported as reason:
        if settings.draft_model is not None or settings.cache_bits != 16:
            wish = "an 8-bit cache" if settings.draft_model is None else "a draft model"
            raise ValueError(f"{wish} needs the native decoder, which cannot run the model: {reason}") from None
        return [TransformersRunner(model.model, StageForward(model.model, cut) if cut else None)]
    return [NativeRunner(each, settings.cache_bits, usable_threads()) for each in decoders]


def connect(arrangement: Arrangement, world: MeshContext | None, part: Part | None) -> Connections:
    """Joins the stages' first ranks in a ring, and rank 0 to each rank with no work. Every rank calls this."""
    if world is None:
        return Connections({}, {}, Watch(None))
    firsts = [stage.ranks[0] for stage in arrangement]
    ring = list(zip(firsts, firsts[1:] + firsts[:1])) if len(firsts) > 1 else []
    spare = sorted(set(range(world.size)) - set(working_ranks(arrangement)))
    senders, receivers = open_links(world.groups[0], ring + [(0, rank) for rank in spare])
    watch = Watch(world.groups[0], dispensable=spare)

    def end_all_waits(loss: str) -> None:
        for sender in senders.values():
            sender.interrupt()
        for receiver in receivers.values():
            receiver.interrupt()
        if part and part.context:
            part.context.groups[0].failures.interrupt(loss)

    watch.on_loss(end_all_waits)
    return Connections(senders, receivers, watch)
