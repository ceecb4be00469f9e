"""One backward pass under DataParallel, from the loss to the summed gradients.

Each term of the loss is weighted where its gradient starts, so all that follows only has to add up. `loss.backward()`
and `model.backward(loss)` both come here.
"""

import functools
import math
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from anyshard import _torch
from anyshard.distributed import MeshContext
from anyshard.parallel.data import dropout
from anyshard.parallel.data.gathered_rows import Collectives
from anyshard.parallel.data.graph import Graph, sum_gradients_of_replicas
from anyshard.parallel.data.loss_terms import Edge, find_terms
from anyshard.parallel.data.loss_weights import ROWS, RankLoss, Term, Totals, Weights
from anyshard.parallel.data.micro_batches import MicroBatchMean
from anyshard.parallel.data.replica import Replica
from anyshard.parallel.data.reports import Plan, Report, gather_reports
from anyshard.parallel.data.requests import Kind, MeshService, Request, pacing, serve_others
from anyshard.parallel.data.scaling import is_spread_over, scale_terms, unscale_leaves

_NO_LOSS = _torch.EngineCall((), ())


@functools.cache
def watch_backward_calls() -> None:
    _torch.intercept_backward(_backward)


@_torch.never_compiled
def _backward(call: _torch.EngineCall) -> None:
    """Stands for autograd's engine. A call that reaches no wrapper, or is nested in another, runs as it is."""
    graph = Graph.behind(call) if _torch.backward_id() < 0 and Replica.any_exists() else None
    if graph and graph.replicas:
        BackwardPass(next(iter(graph.replicas)).context, call, graph).run()
    else:
        call.run()


def run_backward(replica: Replica, loss: Tensor | None, weight: float | None, averages_micro_batches: bool) -> float:
    """Runs a pass that this replica takes part in, with or without a loss. Returns that of all ranks together."""
    replica.refresh()
    call = _NO_LOSS if loss is None else _torch.EngineCall([loss], [torch.ones_like(loss)])
    graph = Graph.behind(call)
    graph.replicas.add(replica)
    return BackwardPass(replica.context, call, graph, weight, averages_micro_batches).run()


class BackwardPass:
    """It holds all that belongs to one pass, so any number of forward passes may be waiting for theirs."""

    def __init__(
        self,
        context: MeshContext,
        call: _torch.EngineCall,
        graph: Graph,
        weight: float | None = None,
        averages_micro_batches: bool = False,
    ) -> None:
        self._context, self._call, self._graph = context, call, graph
        self._weight, self._averages_micro_batches = weight, averages_micro_batches
        self._replicas = sorted(graph.replicas, key=lambda each: each.number)
        self._reducing: list[Replica] = []
        self._collectives = graph.collectives(context)
        self._sharded_tensor_nodes = graph.sharded_tensor_nodes(context)
        self._has_unknown_collectives = Collectives.of(context).may_be_recomputed or bool(self._sharded_tensor_nodes)
        self._edges: list[list[Edge]] = []  # of each term of this rank's loss
        self._error: Exception | None = None
        # While autograd runs.
        self._takes_gradients = self._has_waited = False
        self._collectives_left: float = 0

    def run(self) -> float:
        """Returns the loss of all ranks together."""
        kind = Kind.REDUCING_PASS if any(each.reduces for each in self._replicas) else Kind.ACCUMULATING_PASS
        return self.run_with(_Starts.of(self._context).exchange(kind, self.report()))

    def run_with(self, reports: list[Report]) -> float:
        """Whatever raises, no gradient is left that lacks a part."""
        try:
            if any(report.has_failed for report in reports):
                self._context.raise_first_error(self._error)
            plan = Plan.of(reports, self._context)
            self._prepare(plan)
            mean = self._mean_over_micro_batches(plan)
            totals, weights = self._weigh(plan, mean)
            try:
                self._compute_gradients(plan, mean, weights)
            except Exception as error:
                self._error = error
            self._reduce()
            return totals.loss()
        except BaseException:
            for replica in self._replicas:
                replica.drop_gradients()
            raise
        finally:
            Collectives.of(self._context).end_pass()
            dropout.end_step(self._context)
            for replica in self._replicas:
                replica.end_pass(has_reduced=replica in self._reducing)

    # 1. Each rank says what its loss is made of.

    def report(self) -> Report:
        loss = RankLoss()
        try:
            self._check_replicas()
            if self._call.roots:
                loss = self._read_loss()
        except Exception as error:
            self._error = error
        return Report(
            reduces=[(each.number, each.reduces) for each in self._replicas],
            loss=loss,
            averages_micro_batches=self._averages_micro_batches,
            collectives=list(self._collectives),
            has_unknown_collectives=self._has_unknown_collectives,
            has_failed=self._error is not None,
        )

    def _check_replicas(self) -> None:
        if len(self._replicas) > 1 and (self._averages_micro_batches or any(r.micro_batches for r in self._replicas)):
            raise RuntimeError(
                "model.backward serves one wrapper, and this step reached a second DataParallel. Wrap both modules in "
                "one, freeze the other, or call only loss.backward()"
            )
        if len({(each.context, each.averages) for each in self._replicas}) > 1:
            raise RuntimeError("the DataParallels that one loss reaches must have the same mesh and reduction")

    @torch.no_grad()
    def _read_loss(self) -> RankLoss:
        call, roots, replica = self._call, self._graph.roots, self._replicas[0]
        if self._averages_micro_batches and call.roots[0].numel() != 1:
            raise ValueError(f"a loss has one element, and this one has the shape {tuple(call.roots[0].shape)}")
        scalars = [
            pair for pair in zip(call.roots, call.gradients) if isinstance(pair[0], Tensor) and pair[0].numel() == 1
        ]
        value = math.fsum(float((root * gradient).real) for root, gradient in scalars)
        if replica.averages and any(is_spread_over(root, self._context) for root in call.roots):
            # It is all ranks' loss already, so every rank must start from the whole gradient.
            self._weight = 1.0
            self._call = call._replace(gradients=[gradient * self._context.size for gradient in call.gradients])
        found = [(Term(ROWS), [Edge(None, index) for index in range(len(roots))])]
        if roots and replica.averages and self._weight is None:
            found = find_terms(roots, call.gradients)
        self._edges = [edges for _, edges in found]
        return RankLoss([term for term, _ in found], value, self._graph.rows(replica.latest_rows), self._weight)

    # 2. Each term gets its weight.

    def _prepare(self, plan: Plan) -> None:
        self._replicas, self._reducing = plan.replicas, plan.reducing
        for replica in plan.cleared:
            replica.micro_batches = None
        for replica in plan.replicas:
            replica.refresh()
            replica.reducer.begin()
        for replica in plan.reducing:
            replica.drift.check()

    def _mean_over_micro_batches(self, plan: Plan) -> MicroBatchMean | None:
        """The one that this pass joins. Under `no_sync`, a plain `loss.backward()` is only added."""
        replica = plan.replicas[0]
        if plan.reducing:
            return replica.micro_batches
        if plan.averages_micro_batches:
            replica.micro_batches = replica.micro_batches or MicroBatchMean()
            return replica.micro_batches
        if replica.micro_batches:
            replica.micro_batches.select(None, replica.addends)
        return None

    def _weigh(self, plan: Plan, mean: MicroBatchMean | None) -> tuple[Totals, Weights]:
        replica = plan.replicas[0]
        if mean is None:
            totals = Totals()
            return totals, totals.add(plan.losses, replica.averages)
        weights = mean.add(plan.losses, replica.averages, replica.addends)
        if plan.reducing:
            mean.finish(replica.addends)
        return mean.totals, weights

    # 3. Autograd runs.

    def _compute_gradients(self, plan: Plan, mean: MicroBatchMean | None, weights: Weights) -> None:
        own = weights[self._context.rank]
        keys = sorted({key for of_rank in weights for key, weight in of_rank if weight})
        if mean is None or plan.reducing or not keys:
            self._run_engine(plan, [weight for _, weight in own], has_weight=bool(keys))
            return
        for key in keys:  # whose final weights are not known yet, so their gradients must stay apart
            mean.select(key, plan.replicas[0].addends)
            selected = [weight if each == key or not weight else None for each, weight in own]
            self._run_engine(plan, selected, retains_graph=key != keys[-1])

    def _run_engine(
        self, plan: Plan, weights: Sequence[float | None], has_weight: bool = True, retains_graph: bool = False
    ) -> None:
        context, call, graph = self._context, self._call, self._graph
        self._has_waited = not (plan.collectives or plan.communicates_to_the_end)
        with ExitStack() as hooks:
            hooks.enter_context(pacing(context, self._reducing[0].reducer if self._reducing else None))
            hooks.callback(self._end_backward)
            # This rank's rows have moved the other ranks' losses, even if its own has no weight.
            unreached = Collectives.of(context).own_nodes(plan.collectives - set(self._collectives))
            collectives = [*self._collectives.values(), *unreached]
            gives_zeros = all(edge.reduction for edges in self._edges for edge in edges)  # and not NaN
            matters = any(weights) or bool(collectives) or self._has_unknown_collectives
            self._takes_gradients = has_weight and (matters or gives_zeros)
            self._collectives_left = math.inf if plan.communicates_to_the_end else len(collectives)
            for node in collectives:
                hooks.enter_context(node.register_hook(self._after_collective))
            for node in self._sharded_tensor_nodes:
                sum_gradients_of_replicas(node, context)
                hooks.enter_context(node.register_prehook(lambda _: serve_others(context, Kind.END_OF_FORWARD)))
            for replica in plan.replicas:
                replica.begin_pass(partial(self._on_gradient, replica), self._takes_gradients)
            gradients = scale_terms(graph.roots, call.gradients, list(zip(self._edges, weights)), hooks)
            unscale_leaves(graph.other_leaves, next(filter(None, weights), 1.0), context, hooks)
            if roots := [*call.roots[: len(graph.roots)], *(GradientEdge(node, 0) for node in unreached)]:
                gradients += map(_torch.zeros_for_output, unreached)
                call._replace(roots=roots, gradients=gradients, retain_graph=call.retain_graph or retains_graph).run()

    def _after_collective(self, *_: object) -> None:
        self._collectives_left -= 1

    def _on_gradient(self, replica: Replica, parameter: Tensor, grad: Tensor) -> None:
        if self._takes_gradients:
            replica.reducer.add(parameter, grad)
        # All ranks must start their collectives in one order. Until no others can come, `pacing` sends the buckets.
        if self._reducing[:1] == [replica] and not self._collectives_left:
            self._wait_for_others()
            replica.reducer.send(replica.reducer.count_ready())

    def _end_backward(self) -> None:
        for replica in self._reducing:
            replica.reducer.expect_no_more()
        self._wait_for_others()

    def _wait_for_others(self) -> None:
        """Takes part in the other ranks' collectives until they have none left in this pass."""
        if not self._has_waited:
            self._has_waited = True
            serve_others(self._context, Kind.ALL_DONE if self._reducing else Kind.END_OF_ACCUMULATING_PASS)

    # 4. The gradients are summed.

    def _reduce(self) -> None:
        failures = [replica.reducer.reduce(has_failed=self._error is not None) for replica in self._reducing]
        if any(failures):
            self._context.raise_first_error(self._error)
        if self._error is not None:
            # Or this rank's next step would be reduced with the others' current one.
            self._context.report_failure(self._error)
            raise self._error


class _Starts(MeshService):
    """Exchanges the ranks' reports. A rank that is waiting for something else runs the pass too, with no loss."""

    _own: Report
    _reports: list[Report]

    def exchange(self, kind: Kind, report: Report) -> list[Report]:
        self._own = report
        self.ask(self.request(kind))
        return self._reports

    def serve(self, requests: list[Request | None]) -> bool:
        if requests[self.context.rank] is not None:
            self._reports = gather_reports(self._own, self.context)
            return True
        empty = BackwardPass(self.context, _NO_LOSS, Graph.behind(_NO_LOSS))
        empty.run_with(gather_reports(empty.report(), self.context))
        return False
