"""PyTorch's own OpInfo samples, read from the installed torch."""

import copyreg
import random
import warnings
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


def _op(path):
    return attrgetter(path)(torch.ops)


# Samples travel to the ranks with their function, which may be an ATen op.
for _kind in (torch._ops.OpOverload, torch._ops.OpOverloadPacket):
    copyreg.pickle(_kind, lambda op: (_op, (str(op),)))


@dataclass
class Sample:
    function: object
    args: tuple
    kwargs: dict
    differentiable: bool


def operators(dtype=torch.float32):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db
    return [op for op in op_db if op.supports_dtype(dtype, "cpu") and "empty" not in op.name]


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def copied(tree):
    return tree_map_only(torch.Tensor, lambda x: x.detach().clone(memory_format=torch.contiguous_format), tree)


class _PassesOn(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **kwargs or {})


def samples_of(op, count, seed, dtype=torch.float32):
    """Seeded samples whose first input has a dim to shard, and whose result is dense."""
    found = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        candidates = list(islice(op.sample_inputs("cpu", dtype), 200))
        random.Random(f"{seed} {op.full_name}").shuffle(candidates)
        for each in candidates:
            first, inputs = tensors_in(each.input), (each.input, *each.args)
            everything = tensors_in((inputs, each.kwargs))
            if not first or not first[0].ndim or any(x.layout is not torch.strided for x in everything):
                continue
            try:
                result = op.op(*copied(inputs), **copied(each.kwargs))
            except (RuntimeError, AssertionError):  # it needs a GPU, or memory outside its own elements
                continue
            if all(x.layout is torch.strided for x in tensors_in(result)):
                found.append(Sample(op.op, copied(inputs), copied(each.kwargs), op.supports_autograd))
            if len(found) == count:
                break
    return found


def evaluate(sample, gradients, place=lambda x: x, fetch=lambda x: x, watch=nullcontext):
    """The sample's results, its inputs' gradients, and the next random number. `place` shards, and `fetch` gathers."""
    args, kwargs = copied((sample.args, sample.kwargs))
    if gradients and sample.differentiable:
        for x in tensors_in(args[0]):
            x.requires_grad_(x.is_floating_point() or x.is_complex())
        for x in tensors_in((args[1:], kwargs)):
            x.requires_grad_(x.is_floating_point() and gradients == "all")
    args, kwargs = tree_map_only(torch.Tensor, place, (args, kwargs))
    torch.default_generator.manual_seed(0)  # torch.manual_seed takes milliseconds to note its caller for each GPU
    with watch():
        results = sample.function(*args, **kwargs)
    next_draw = torch.randint(1 << 30, ())
    results = tree_map_only(torch.Tensor, fetch, results)
    tracked = [x for x in tensors_in(results) if x.requires_grad]
    leaves = [x for x in tensors_in((args, kwargs)) if x.requires_grad]
    weights = [torch.arange(1, x.numel() + 1).cos().view(x.shape).to(x.device, x.dtype) for x in tracked]
    grads = torch.autograd.grad(tracked, leaves, weights, allow_unused=True) if tracked else []
    grads = [
        torch.zeros(x.shape, dtype=x.dtype, device=x.device) if g is None else fetch(g) for x, g in zip(leaves, grads)
    ]
    return copied((tree_leaves(results), grads, next_draw))


def in_float64(sample, gradients, like):
    """A second opinion, for where one process's own float32 result is mostly rounding error."""
    wide = tree_map_only(
        torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, (sample.args, sample.kwargs)
    )
    try:
        # Under any dispatch mode, as for any subclass, torch picks gradient formulas that never divide by an input.
        with _PassesOn():
            results = evaluate(Sample(sample.function, *wide, sample.differentiable), gradients)
    except RuntimeError:
        return like
    return [
        a.to(b.dtype) if isinstance(b, torch.Tensor) else a for a, b in zip(tree_leaves(results), tree_leaves(like))
    ]


def mismatch(found, expected):
    """Why two results differ, or None."""
    found, expected = tree_leaves(found), tree_leaves(expected)
    if len(found) != len(expected):
        return f"{len(found)} results for {len(expected)}"
    for a, b in zip(found, expected):
        if not isinstance(b, (torch.Tensor, float, complex)):
            if a != b:
                return f"{a} for {b}"
            continue
        are_alike = type(a) is type(b) is torch.Tensor and a.dtype is b.dtype is not torch.complex32
        if are_alike and a.equal(b):  # most are, and this is quicker
            continue
        try:
            # Sums run in another order, so the error follows the largest value and not each one's own.
            finite = torch.as_tensor(b)[torch.as_tensor(b).isfinite()]
            is_inexact = finite.is_floating_point() or finite.is_complex()
            scale = max(1.0, float(finite.abs().max())) if is_inexact and finite.numel() else 1.0
            rtol, atol = (1e-4, 1e-5 * scale) if is_inexact else (0, 0)
            torch.testing.assert_close(a, b, rtol=rtol, atol=atol, equal_nan=True)
        except (AssertionError, TypeError) as error:
            return " ".join(str(error).split())
    return None
