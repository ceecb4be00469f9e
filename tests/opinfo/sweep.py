"""Runs OpInfo samples on 4 real ranks, and compares every rank's result with one process's.

python -m tests.opinfo.sweep [MODE ...] [--only NAME ...]

anyshard  the first input in ragged shards on a random dim, the others replicated
dtensor   the same dims, with DTensor's own shards
gradients as anyshard, and the first input's gradient too
awkward   every input in a random layout on a 2x2 mesh, interleaved and pending ones too, with all gradients
compiled  as gradients, in one graph of torch.compile: one sample of every tenth op, if torch can compile it
"""

import argparse
import dataclasses
import random
import re
import sys
import warnings
from collections import Counter
from contextlib import contextmanager, nullcontext

import torch
from torch.utils._pytree import tree_map_only

import anyshard as ash
from anyshard.distributed.launch import Workers
from tests.gpu.sharing import share_gpus
from tests.opinfo.samples import evaluate, in_float64, mismatch, operators, samples_of, tensors_in
from tests.splits import awkwardly, ragged_sizes

RANKS = 4
GRADIENTS = {"anyshard": None, "dtensor": None, "gradients": "first", "awkward": "all", "compiled": "first"}
TITLES = {
    "anyshard": "The first in ragged shards, some empty",
    "gradients": "The same, with its gradient",
    "awkward": "All in random layouts on a 2x2 mesh, with all gradients",
    "compiled": "A tenth of the ops, compiled, with the first one's gradient",
    "dtensor": "DTensor, with its own shards of the same dims",
}
# From best to worst. An op gets the worst outcome among its samples.
OUTCOMES = ["right with no collective", "right", "right after gathering", "raises", "hangs or crashes", "wrong"]


def _compiled(sample, backend):
    torch.compiler.reset()
    function = torch.compile(lambda *args, **kwargs: sample.function(*args, **kwargs), fullgraph=True, backend=backend)
    return dataclasses.replace(sample, function=function)


def _on_rank(sample, mode, seed, strict, backend):
    if mode == "compiled":
        sample = _compiled(sample, backend)
    warnings.simplefilter("ignore")
    rng, firsts, counts = random.Random(seed), len(tensors_in(sample.args[0])), []
    draw = rng.random()
    mesh = ash.init((2, 2) if mode == "awkward" else None, device=tensors_in(sample.args)[0].device.type)

    def place(x):
        nonlocal firsts
        firsts -= 1
        dim = int(draw * x.ndim) if firsts >= 0 and x.ndim else None
        if mode == "awkward":
            return awkwardly(rng, x, mesh)
        if mode == "dtensor":
            from torch.distributed import tensor as dt

            return dt.distribute_tensor(x, mesh, [dt.Replicate() if dim is None else dt.Shard(dim)], src_data_rank=None)
        placement = ash.Replicate() if dim is None else ash.Shard(dim, ragged_sizes(rng, x.shape[dim], RANKS))
        return ash.distribute(x, mesh, [placement], src=None)

    @contextmanager
    def count_collectives():
        # The process group's own counter, so that both libraries are measured alike.
        group = mesh.get_group(0)
        before = group._get_sequence_number_for_group()
        with ash.trace() as log:
            yield
        counts.append(group._get_sequence_number_for_group() - before + len(log.collectives))

    try:
        fetch = lambda x: x.full_tensor().clone() if hasattr(x, "full_tensor") else x  # noqa: E731
        with ash.strict() if strict else nullcontext():
            return "returned", evaluate(sample, GRADIENTS[mode], place, fetch, count_collectives), counts[0]
    except Exception as error:
        return "raised", " ".join(f"{type(error).__name__}: {error}".split())[:2000], 0


class Sweep:
    def __init__(self, mode, patience=30, backend="aot_eager", device="cpu"):
        self.mode, self.patience, self.backend, self.device, self.workers = mode, patience, backend, device, None

    def close(self):
        if self.workers:
            self.workers.close()
        self.workers = None

    def judge(self, sample, seed):
        """An outcome and its reason, or None if one process cannot run the sample either."""
        args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to(self.device), (sample.args, sample.kwargs))
        sample = dataclasses.replace(sample, args=args, kwargs=kwargs)
        try:
            expected = evaluate(sample, GRADIENTS[self.mode])
            if self.device == "cuda" and mismatch(evaluate(sample, GRADIENTS[self.mode]), expected):
                return None  # it is random, and a GPU's numbers depend on the layout
            if self.mode == "compiled":
                evaluate(_compiled(sample, "aot_eager"), GRADIENTS[self.mode])
        except (RuntimeError, TypeError, ValueError):
            return None
        if not self.workers:
            self.workers = Workers(RANKS)
            library = "torch.distributed.tensor" if self.mode == "dtensor" else "anyshard"
            self.workers.run(lambda: __import__(library) and None, timeout=120)  # so that no sample waits for it
            if self.device == "cuda":
                self.workers.run(share_gpus, timeout=120)
        try:
            reports = self.workers.run(_on_rank, sample, self.mode, seed, True, self.backend, timeout=self.patience)
            gathers = all(report[0] == "raised" and "strict() forbids" in report[1] for report in reports)
            lacking_rule = re.search(r"[\w.]+ has no sharding rule", reports[0][1])[0] if gathers else ""
            if gathers:
                reports = self.workers.run(
                    _on_rank, sample, self.mode, seed, False, self.backend, timeout=self.patience
                )
        except (TimeoutError, RuntimeError) as error:
            self.close()
            return "hangs or crashes", str(error)
        if errors := [report[1] for report in reports if report[0] == "raised"]:
            if len(errors) < RANKS:  # the others would wait for these ranks in their next collective
                self.close()
                return "hangs or crashes", f"only {len(errors)} raised {errors[0]}"
            return "raises", errors[0]
        for report in reports:
            reason = mismatch(report[1], expected)
            if reason and mismatch(report[1], in_float64(sample, GRADIENTS[self.mode], expected)):
                return "wrong", reason
        if gathers:
            return "right after gathering", lacking_rule
        return "right" if any(report[2] for report in reports) else "right with no collective", ""

    def run(self, ops, count=4, seed=0, dtype=torch.float32):
        """Each op's name, outcome and reason."""
        warnings.simplefilter("ignore")
        try:
            for op in ops:
                samples = samples_of(op, count, seed, dtype)
                verdicts = [self.judge(each, f"{seed} {op.full_name} {i}") for i, each in enumerate(samples)]
                verdicts = [verdict for verdict in verdicts if verdict is not None]
                if verdicts:
                    yield op.full_name, *max(verdicts, key=lambda verdict: OUTCOMES.index(verdict[0]))
        finally:
            self.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("modes", nargs="*", default=list(TITLES))
    parser.add_argument("--only", nargs="+", help="names of ops")
    parser.add_argument("--samples", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--backend", default="inductor", help="of torch.compile")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    dtype = getattr(torch, options.dtype)
    ops = [op for op in operators(dtype) if not options.only or {op.name, op.full_name} & set(options.only)]
    table = []
    for mode in options.modes:
        tally = Counter()
        sweep, chosen, samples = Sweep(mode, patience=10, device=options.device), ops, options.samples
        if mode == "compiled":
            sweep, samples = Sweep(mode, 120, options.backend, options.device), 1
            chosen = ops if options.only else ops[options.seed % 10 :: 10]
        for name, outcome, reason in sweep.run(chosen, samples, options.seed, dtype):
            tally[outcome] += 1
            if reason:
                print(f"{mode}: {name} {outcome}: {reason}", file=sys.stderr)
        free, right, gathered, *bad = (tally[outcome] for outcome in OUTCOMES)
        under_strict = "" if mode == "dtensor" else free + right
        table.append([TITLES[mode], tally.total(), free + right + gathered, under_strict, free, *bad])
    header = [
        "Inputs",
        "Ops",
        "Right",
        "Right under `strict()`",
        "With no collective",
        "Raise",
        "Hang or crash",
        "Wrong",
    ]
    for row in (header, ["---"] * len(header), *table):
        print("|", " | ".join(map(str, row)), "|")


if __name__ == "__main__":
    main()
