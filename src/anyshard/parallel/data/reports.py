"""What the ranks tell each other as a backward pass begins, and the plan that all of them draw from it."""

from collections.abc import Sequence
from typing import NamedTuple

from anyshard.distributed import MeshContext
from anyshard.parallel.data.loss_weights import RankLoss
from anyshard.parallel.data.replica import Replica
from anyshard.parallel.data.requests import find_numbered, numbered_on


class Report(NamedTuple):
    reduces: Sequence[tuple[int, bool]]  # for the number of each replica that the rank's loss reaches
    loss: RankLoss
    averages_micro_batches: bool  # as `model.backward` does
    collectives: Sequence[int]  # those that the loss depends on
    has_unknown_collectives: bool
    has_failed: bool
    cleared: Sequence[int] = ()  # the replicas whose micro-batches `zero_grad` has dropped


def gather_reports(own: Report, context: MeshContext) -> list[Report]:
    replicas = [each for each in numbered_on(context) if isinstance(each, Replica)]
    cleared = [each.number for each in replicas if each.micro_batches and each.micro_batches.was_cleared()]
    reports = map(Report._make, context.all_gather_json(own._replace(cleared=cleared)))
    return [each._replace(loss=RankLoss.from_json(each.loss)) for each in reports]


class Plan(NamedTuple):
    """It is the same on all ranks, whatever each one's own loss reaches."""

    replicas: list[Replica]
    reducing: list[Replica]  # those that are not under `no_sync`
    cleared: list[Replica]
    losses: list[RankLoss]
    averages_micro_batches: bool
    collectives: set[int]
    communicates_to_the_end: bool  # as far as the ranks can tell

    @staticmethod
    def of(reports: list[Report], context: MeshContext) -> "Plan":
        pairs = sorted({(number, reduces) for report in reports for number, reduces in report.reduces})
        replicas = [find_numbered(context, number) for number, _ in pairs]
        reducing = [replica for replica, (_, reduces) in zip(replicas, pairs) if reduces]
        if len(dict(pairs)) < len(pairs) or (reducing and not all(report.reduces for report in reports)):
            raise RuntimeError(
                "the ranks are not in the same backward pass. A rank that has no batch must call model.backward(None)"
            )
        styles = {report.averages_micro_batches for report in reports if report.loss.terms}
        if len(styles) > 1 and not reducing:
            raise RuntimeError("under no_sync, some ranks called model.backward(loss) and others loss.backward()")
        return Plan(
            replicas,
            reducing,
            cleared=[each for each in replicas if any(each.number in report.cleared for report in reports)],
            losses=[report.loss for report in reports],
            averages_micro_batches=styles == {True},
            collectives={number for report in reports for number in report.collectives},
            communicates_to_the_end=any(each.sharded for each in replicas)
            or any(report.has_unknown_collectives for report in reports),
        )
