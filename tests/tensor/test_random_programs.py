"""Seeded random programs of views, in-place writes, shape changes, indexing and reductions, against plain torch."""

import random
from math import prod

import pytest
import torch
from torch.testing import assert_close

import anyshard as ash
from tests.splits import awkward_placements
from tests.tiny import whole

PROGRAMS, STEPS = 120, 10


def draw_step(rng, shapes):
    """One line of a program, whose tensors so far are `v[0]`, `v[1]` and so on. It may be one that torch refuses."""
    number = rng.choice([len(shapes) - 1, rng.randrange(len(shapes))])
    x, shape = f"v[{number}]", shapes[number]
    y = f"v[{rng.randrange(len(shapes))}]"
    twin = f"v[{rng.choice([each for each, other in enumerate(shapes) if other == shape])}]"
    dim, other_dim = (rng.randrange(max(1, len(shape))) for _ in range(2))
    size = shape[dim] if shape else 1
    at, start = rng.randrange(-size, size) if size else 0, rng.randint(0, size)
    before = ":, " * dim
    indices = f"wrap({rng.sample(range(size), rng.randint(0, size))})"
    views = [
        f"{x}[{before}{at}]",
        f"{x}[{before}{start // 2}::{rng.randint(1, 2)}]",
        f"{x}.narrow({dim}, {start}, {rng.randint(0, size - start)})",
        f"{x}.transpose({dim}, {other_dim})",
        f"{x}.unsqueeze({dim})",
        f"{x}.diagonal()",
        f"{x}.view(-1)",
    ]
    copies = [
        f"{x} * {twin}",
        f"{x}.sin() + {y}.sum()",
        f"{x}.flip({dim})",
        f"{x}[{before}{indices}]",
        f"{x}[{x} > 0.1]",
        f"torch.cat([{x}, {twin}], {dim})",
        f"{x}.sum({dim})",
        f"{x}.cumsum({dim})",
        f"{x}.logsumexp({dim}, keepdim=True).clamp(min=-9)",
    ]
    writes = [
        f"{x}.mul_(1.5)",
        f"{x}.add_({twin}.clone())",
        f"{x}[{before}{at}] = {y}.sum()",
        f"{x}[{before}{indices}] = 0.25",
        f"{x}[{x} > 0.1] = -0.5",
        f"{x}.index_fill_({dim}, {indices}, 0.75)",
        f"{x}.index_fill_({dim}, {indices}, {y}.sum())",
    ]
    shape_changes = [f"{x}.t_()", f"{x}.transpose_({dim}, {other_dim})", f"{x}.unsqueeze_({dim})", f"{x}.squeeze_()"]
    kind = rng.choices([views, copies, writes, shape_changes], [3, 2, 2, 2])[0]
    return f"v.append({rng.choice(kind)})" if kind in (views, copies) else rng.choice(kind)


def run(lines, leaves, wrap):
    values = [leaf * 1 for leaf in leaves]
    for line in lines:
        exec(line, {"torch": torch, "v": values, "wrap": lambda items: wrap(torch.tensor(items, dtype=torch.int64))})
    return values


def results_of(lines, leaves, wrap=lambda indices: indices):
    """Every tensor's last value, and the leaves' gradients under a loss that weighs each element differently."""
    values = run(lines, leaves, wrap)
    weights = [wrap(torch.arange(x.numel(), dtype=x.dtype).view(x.shape) + 1) for x in values]
    loss = sum((x * weight).sum() for x, weight in zip(values, weights))
    gradients = torch.autograd.grad(loss, [leaf for leaf in leaves if leaf.requires_grad])
    return [whole(x).detach() for x in values], [whole(x).detach() for x in gradients]


def draw_program(seed, mesh_shape):
    """Its seed, lines, leaves and their placements, and one process's results."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shapes = [[rng.choice([0, 1, 2, 3, 3, 4, 5, 5]) for _ in range(rng.randint(1, 3))] for _ in range(2)]
    leaves = [torch.randn(shape, dtype=torch.float64, generator=generator) for shape in shapes]
    leaves[0].requires_grad_()
    leaves[1].requires_grad_(seed % 2 == 0)
    lines, values = [], leaves
    while len(lines) < STEPS:
        line = draw_step(rng, [x.shape for x in values])
        try:
            values, gradients = results_of([*lines, line], leaves)
        except (RuntimeError, IndexError):
            continue
        lines.append(line)
    return seed, lines, leaves, [awkward_placements(rng, x.shape, mesh_shape) for x in leaves], (values, gradients)


def check_programs(mesh_shape, programs):
    mesh = ash.init(mesh_shape)

    def replicate(x):
        return ash.distribute(x, mesh, [ash.Replicate()] * mesh.ndim, src=None)

    for seed, lines, leaves, placements, expected in programs:
        sharded = [ash.distribute(x, mesh, each, src=None) for x, each in zip(leaves, placements)]
        try:
            assert_close(results_of(lines, sharded, replicate), expected)
        except Exception as error:
            error.add_note("\n".join([f"seed {seed}:", *map(repr, sharded), *lines]))
            raise


@pytest.mark.parametrize(
    ("mesh_shape", "seeds"),
    [
        ((3,), range(PROGRAMS)),
        pytest.param((2, 2), range(PROGRAMS, 2 * PROGRAMS), marks=pytest.mark.slow),
        pytest.param((4,), range(1000, 2000), marks=pytest.mark.slow),
        pytest.param((2, 2), range(2000, 3000), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_programs_give_the_values_and_gradients_of_one_process(on_ranks, mesh_shape, seeds):
    on_ranks(prod(mesh_shape), check_programs, mesh_shape, [draw_program(seed, mesh_shape) for seed in seeds])
