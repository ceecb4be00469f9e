"""Finds what a backward pass will reach, before it starts."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from anyshard import _torch
from anyshard.distributed import MeshContext
from anyshard.layout import REPLICATE, Partial
from anyshard.parallel.data.forward_pass import ForwardPass, forward_pass_of
from anyshard.parallel.data.gathered_rows import collective_of
from anyshard.parallel.data.replica import Replica, owner_of


@dataclass
class Graph:
    roots: list[GradientEdge]
    replicas: set[Replica] = field(default_factory=set)  # that will get gradients
    forward_passes: set[ForwardPass] = field(default_factory=set)
    other_leaves: list[Any] = field(default_factory=list)  # the accumulators of tensors that no wrapper holds
    functions: list[Any] = field(default_factory=list)  # the nodes that are not aten's

    @staticmethod
    def behind(call: _torch.EngineCall) -> "Graph":
        """It is empty unless every root has a graph."""
        has_graph = all(isinstance(root, GradientEdge) or root.requires_grad for root in call.roots)
        roots = [
            root if isinstance(root, GradientEdge) else get_gradient_edge(root) for root in call.roots if has_graph
        ]
        graph, seen = Graph(roots), {root.node for root in roots}
        stack: list[Any] = list(seen)
        while stack:
            node = stack.pop()
            children = node.next_functions
            if not children and hasattr(node, "variable"):
                if (owner := owner_of(node.variable)) is None:
                    graph.other_leaves.append(node)
                elif node.variable.requires_grad:
                    graph.replicas.add(owner)
                continue
            if forward := forward_pass_of(node):
                graph.forward_passes.add(forward)
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                graph.functions.append(node)
            for child, _ in children:
                if child is not None and child not in seen:
                    seen.add(child)
                    stack.append(child)
        # A reentrant checkpoint hides its parameters.
        called = {forward.replica for forward in graph.forward_passes}
        graph.replicas.update(each for each in called if any(parameter.requires_grad for parameter in each.parameters))
        if call.inputs:
            graph.replicas &= {owner_of(getattr(getattr(each, "node", None), "variable", each)) for each in call.inputs}
        return graph

    def rows(self, default: float) -> float:
        """Those of the forward passes that it reaches. They are NaN unless all have the same."""
        rows = {forward.rows if forward.weight is None else forward.weight for forward in self.forward_passes} or {
            default
        }
        return rows.pop() if len(rows) == 1 else float("nan")

    def collectives(self, context: MeshContext) -> dict[int, Any]:
        """The nodes of batch norm and `all_gather` over these ranks, by their numbers."""
        return {number: node for node in self.functions if (number := collective_of(node, context)) is not None}

    def sharded_tensor_nodes(self, context: MeshContext) -> list[Any]:
        """The nodes at which plain tensors become sharded over these ranks, or the reverse."""
        specs = (
            (node, getattr(node, "local_gradient_spec", None) or _from_local_spec(node)) for node in self.functions
        )
        return [node for node, spec in specs if spec and context.size > 1 and context.groups[0] in spec.context.groups]


def _from_local_spec(node: Any) -> Any:
    return node.spec if hasattr(node, "gradient_layout") else None


def sum_gradients_of_replicas(node: Any, context: MeshContext) -> None:
    """Makes a `full_tensor` or a `to_local` add up the ranks' gradients, each of which has only its rank's weight."""
    if spec := getattr(node, "local_gradient_spec", None):
        axis = spec.context.groups.index(context.groups[0])
        if spec.layout[axis] == REPLICATE:
            node.local_gradient_spec = spec.laid_out((*spec.layout[:axis], Partial(), *spec.layout[axis + 1 :]))
