"""Checks a rule against the dense op in one process, by playing every rank."""

import functools
import random
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from anyshard import _torch
from anyshard.layout import REDUCTIONS, REPLICATE, Partial, ResolvedShard, Runs, local_shape
from anyshard.tensor.rules import (
    Call,
    Decomposition,
    LocalKernel,
    Operand,
    as_indices,
    is_placeholder,
    replaced,
    sharding_function_of,
    slots,
)
from anyshard.tensor.rules.solver import allowed, join_strategies
from tests.opinfo.samples import copied, mismatch
from tests.splits import addends

RANKS = 3
REDUCE = {"sum": torch.add, "prod": torch.mul, "max": torch.maximum, "min": torch.minimum}
_threads = ThreadPoolExecutor(RANKS)


class Recorder(TorchDispatchMode):
    """Keeps a seeded few of each ATen op's calls, favouring those with the most elements to cut."""

    def __init__(self, count):
        super().__init__()
        self._count, self._rng, self._kept = count, random.Random(0), defaultdict(dict)

    @property
    def calls(self):
        return {op: list(kept.values()) for op, kept in self._kept.items()}

    def _offer(self, op, given, tensors):
        kept, priority = self._kept[op], (min(6, max(x.numel() for x in tensors)), self._rng.random())
        if len(kept) < self._count or priority > min(kept):
            kept[priority] = copied(given)
        if len(kept) > self._count:
            del kept[min(kept)]

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        signature = _torch.signature(op)
        given = dict(zip(signature.positional, args)) | (kwargs or {})
        tensors = [x for _, x in slots(given, signature.tensors, torch.Tensor)]
        is_usual = all(
            x.layout is torch.strided and not x.is_conj() and not x.is_neg() and x.numel() < 5000 for x in tensors
        )
        if (
            tensors
            and is_usual
            and not signature.outs
            and torch.Tag.inplace_view not in op.tags
            and sharding_function_of(op)
        ):
            self._offer(op, given, tensors)
        return op(*args, **kwargs or {})


def _awkward_cuts(size):
    yield Runs.from_sizes([size - 1, 0, 1] if size else [0, 0, 0])
    yield Runs.of((2 - index % 2, 1) for index in range(size))
    yield Runs.of([(1, size // 2), (0, size - size // 2)])


def _situations(tensors):
    """How the inputs may be placed along one axis."""
    yield {}
    for op in REDUCTIONS:
        if not (op in ("max", "min") and any(x.is_complex() or x.isnan().any() for x in tensors.values())):
            yield dict.fromkeys(tensors, Partial(op))
    for slot, x in tensors.items():
        for dim, size in enumerate(x.shape):
            yield from ({slot: ResolvedShard(dim, runs)} for runs in _awkward_cuts(size))


def _part(x, axis, rank):
    if isinstance(axis, ResolvedShard):
        return x.index_select(axis.dim, as_indices(axis.runs.indices(rank), x.device))
    return (addends(x, axis.reduce_op, RANKS)[rank] if isinstance(axis, Partial) else x).clone()


def _join(parts, axis):
    if not isinstance(parts[0], torch.Tensor) or all(map(is_placeholder, parts)):
        return parts[0]
    if isinstance(axis, Partial):
        return REDUCE[axis.reduce_op](REDUCE[axis.reduce_op](parts[0], parts[1]), parts[2])
    if not isinstance(axis, ResolvedShard):
        return parts[-1]
    order = torch.cat([as_indices(axis.runs.indices(rank), parts[0].device) for rank in range(RANKS)])
    joined = torch.cat(parts, axis.dim).index_select(axis.dim, order.argsort())
    assert [part.shape for part in parts] == [local_shape((axis,), joined.shape, (rank,)) for rank in range(RANKS)]
    return joined


def _listed(result):
    return list(result) if isinstance(result, (tuple, list)) else [result]


class _PeersOnThreads:
    """One rank's end of collectives among threads."""

    size = RANKS

    def __init__(self, rank, board, barrier):
        self.rank, self.board, self.barrier = rank, board, barrier

    def _swap(self, value):
        self.board[self.rank] = value
        self.barrier.wait()
        values = list(self.board)
        self.barrier.wait()
        return values

    def all_reduce(self, tensor, op="sum"):
        tensor.copy_(functools.reduce(REDUCE[op], self._swap(tensor.clone())))

    def all_gather(self, tensor, counts):
        return self.all_to_all(tensor.flatten().repeat(RANKS), [tensor.numel()] * RANKS, counts)

    def all_to_all(self, tensor, sent, received):
        parts = [each[self.rank] for each in self._swap(tensor.flatten().clone().split(list(sent)))]
        assert list(map(len, parts)) == list(received)
        return torch.cat(parts)


def _play(call, sharding, strategy, given, tensors):
    solution, board, barrier = join_strategies(call, [strategy]), [None] * RANKS, threading.Barrier(RANKS, timeout=10)

    def run(rank):
        local = {slot: _part(x, solution.inputs[slot][0], rank) for slot, x in tensors.items()}
        kernel = LocalKernel(call, sharding, solution, [_PeersOnThreads(rank, board, barrier)])
        return _listed(kernel.compute(replaced(given, local))), [local[slot] for slot in call.written]

    may_communicate = solution.exchanges or not sharding.is_traceable
    rounds = list((_threads.map if may_communicate else map)(run, range(RANKS)))
    results, written = zip(*rounds)
    return (
        [_join(parts, solution.output(i)[0]) for i, parts in enumerate(zip(*results))],
        [_join(parts, solution.output(0)[0]) for parts in zip(*written)],
    )


def _dense(op, given, call):
    arguments = copied(given)
    result = op(**arguments)
    written = dict(slots(arguments, call.signature.tensors, torch.Tensor))
    return _listed(result), [written[slot] for slot in call.written]


def _decomposed(decomposition, given, call):
    arguments = call.signature.defaults | copied(given)
    written = dict(slots(arguments, call.signature.tensors, torch.Tensor))
    positional = [arguments.pop(name) for name in call.signature.positional]
    result = decomposition.define(*positional, **arguments)
    if call.written == ["self"]:
        written["self"].copy_(result)
    return _listed(result), [written[slot] for slot in call.written]


def _comparable(found, expected, call):
    """Leaves out what the op does not define."""
    if (torch.Tag.nondeterministic_seeded in call.op.tags and "attention" not in call.name) or "empty" in call.name:
        return tree_map_only(torch.Tensor, lambda x: (tuple(x.shape), str(x.dtype)), (found, expected))
    wanted = call.get("output_mask") or [call.name != "log_sigmoid_forward" or i == 0 for i in range(len(found[0]))]
    if call.name == "mkldnn_rnn_layer":  # the last is a workspace
        wanted = [True, True, True, False]
    if call.name.startswith("nll_loss") and call["reduction"] == 0:
        wanted = [True, False]
    return [[x for x, keep in zip(results, wanted) if keep] + written for results, written in (found, expected)]


def faults(op, given):
    """Tries every strategy that the rule offers in every situation, and describes those that are wrong."""
    tensors = dict(slots(given := copied(given), _torch.signature(op).tensors, torch.Tensor))
    tried, expected = set(), None
    for situation in _situations(tensors):
        axes = {id(x): situation.get(slot, REPLICATE) for slot, x in tensors.items()}
        call = Call(op, given, lambda x, axes=axes: Operand(tuple(x.shape), x.stride(), 0, x.dtype, (axes[id(x)],)))
        try:
            sharding = sharding_function_of(op)(call)
        except Exception as error:
            yield f"{op} on {[tuple(x.shape) for x in tensors.values()]} has no sharding: {error!r}"
            continue
        if sharding is None:
            continue
        strategies = (
            ["decomposed"]
            if isinstance(sharding, Decomposition)
            else allowed(call, sharding, list(axes.values()), RANKS)
        )
        for strategy in strategies:
            if (described := repr(strategy)) in tried:
                continue
            tried.add(described)
            expected = expected or _dense(op, given, call)
            try:
                found = (
                    _decomposed(sharding, given, call)
                    if strategy == "decomposed"
                    else _play(call, sharding, strategy, given, tensors)
                )
                reason = mismatch(*_comparable(found, expected, call))
            except Exception as error:
                reason = repr(error)
            if reason:
                yield f"{op} on {[tuple(x.shape) for x in tensors.values()]} as {strategy}: {reason}"
