"""Loads each rank's part of a model, and connects the ranks. All run this code, however they were started."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

from anyshard._progress import Progress, no_progress
from anyshard.backends.protocol import Backend, RankSetup, Runner
from anyshard.decoder import PAGE_TOKENS
from anyshard.engine.executor import ExecutorInfo
from anyshard.engine.pipeline import Pipeline, Ring, relay
from anyshard.engine.settings import Settings
from anyshard.engine.stage import StageRank
from anyshard.planning.arrangement import Arrangement, working_ranks
from anyshard.planning.choosing import Decision, Planner, SplitRequest, decide
from anyshard.transport.groups import RankGroup
from anyshard.transport.links import Receiver, Sender
from anyshard.transport.watch import Watch


class _Connections(NamedTuple):
    """A rank's links, by the rank at their other end."""

    senders: dict[int, Sender]
    receivers: dict[int, Receiver]
    ring: Ring | None  # on the first rank of one of several stages
    watch: Watch


def lead(
    settings: Settings, backends: Sequence[Backend], world: RankGroup, threads: int, progress: Progress
) -> Pipeline:
    """Rank 0 calls this, while any others call `follow`. The back ends are the model's, and any draft model's."""
    (arrangement, expected, _), stage = _load(settings, backends, world, threads, progress)
    assert stage is not None
    weight_bytes, page_bytes = _count_bytes(settings, world, stage)
    senders, _, ring, watch = _connect(arrangement, world, stage)
    runner, *draft = stage.runners
    info = ExecutorInfo(
        backend=backends[0].name,
        abilities=runner.abilities,
        vocabulary=backends[0].text.vocabulary,
        context_length=min(each.text.context_length for each in backends),
        cache_tokens=settings.cache_bytes // page_bytes * PAGE_TOKENS,
        weight_bytes=weight_bytes,
        kernel=runner.kernel,
        arrangement=arrangement,
        expected=expected,
        draft_vocabulary=backends[1].text.vocabulary if draft else 0,
        draft_cost=_stored_bytes(backends[1]) / _stored_bytes(backends[0]) if draft else 0.0,
    )
    spare = [end for rank, end in senders.items() if rank not in working_ranks(arrangement)]
    return Pipeline(info, stage, ring, spare, watch)


def follow(settings: Settings, backends: Sequence[Backend], world: RankGroup, threads: int) -> None:
    """Does the work of a rank other than the first, until that dismisses it."""
    with warnings.catch_warnings(action="ignore"):  # the first rank has the same to say
        decision, stage = _load(settings, backends, world, threads, no_progress)
        _count_bytes(settings, world, stage)
        _, receivers, ring, watch = _connect(decision.arrangement, world, stage)
    with watch.keeping():
        if stage is None:
            receivers[0].receive(timeout=None)
        elif ring:
            relay(stage, ring)
        else:
            stage.follow()


def split_request(settings: Settings) -> SplitRequest:
    shares = None if settings.finds_shares else settings.shares
    return SplitRequest(settings.split, shares, settings.cache_bytes, settings.cache_bits)


def _load(
    settings: Settings, backends: Sequence[Backend], world: RankGroup, threads: int, progress: Progress
) -> tuple[Decision, StageRank | None]:
    """A rank that has no work is in no stage."""
    with backends[0].open(world, progress) as (sizes, load):
        decision = decide(Planner(sizes, split_request(settings)), world, threads)
        if decision.shortage and settings.finds_shares:
            raise ValueError(decision.shortage)
        if decision.shortage:
            warnings.warn(decision.shortage, stacklevel=1)
        own = [(stage, group) for stage in decision.arrangement if (group := world.subgroup(stage.ranks))]
        with world.shared_errors():
            if not own:
                return decision, None
            setup = RankSetup(*own[0], threads, settings.is_pinned, settings.cache_bits)
            runners = [load(setup)]
            if setup.stage.ranks[0] == 0:
                runners += [_load_draft(each, setup, progress) for each in backends[1:]]
            return decision, StageRank(setup.group, runners)


def _load_draft(backend: Backend, setup: RankSetup, progress: Progress) -> Runner:
    """The first stage has all its layers."""
    with backend.open(setup.group, progress) as (_, load):
        return load(setup._replace(stage=setup.stage._replace(layers=None)))


def _stored_bytes(backend: Backend) -> int:
    workload = backend.sizes().workload(16)
    return sum(workload.layer_bytes) + workload.vocabulary_bytes


def _count_bytes(settings: Settings, world: RankGroup, stage: StageRank | None) -> tuple[list[int], int]:
    """Each rank's bytes of weights, and the bytes of a page on all ranks."""
    own = (stage.runners[0].weight_bytes, sum(each.page_bytes for each in stage.runners)) if stage else (0, 0)
    weight_bytes, page_bytes = zip(*world.all_gather_json(own))
    if (least := sum(page_bytes)) > settings.cache_bytes:
        raise ValueError(f"the cache needs {least:,} bytes at least, and may take {settings.cache_bytes:,}")
    return list(weight_bytes), least


def _connect(arrangement: Arrangement, world: RankGroup, stage: StageRank | None) -> _Connections:
    """Joins the stages' first ranks in a ring, and rank 0 to each rank with no work."""
    firsts = [each.ranks[0] for each in arrangement]
    following = dict(zip(firsts, firsts[1:] + firsts[:1])) if len(firsts) > 1 else {}
    spare = sorted(set(range(world.size)) - set(working_ranks(arrangement)))
    senders, receivers = world.open_links([*following.items(), *((0, rank) for rank in spare)])
    watch = Watch(world, dispensable=spare)

    def end_all_waits(loss: str) -> None:
        for sender in senders.values():
            sender.interrupt()
        for receiver in receivers.values():
            receiver.interrupt()
        if stage:
            stage.group.interrupt(loss)

    watch.on_loss(end_all_waits)
    ring = Ring(next(iter(receivers.values())), senders[following[world.rank]]) if world.rank in following else None
    return _Connections(senders, receivers, ring, watch)
