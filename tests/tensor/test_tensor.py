"""Making, moving and inspecting sharded tensors."""

import copy
import pickle
import random
import warnings
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import anyshard as ash
from anyshard import Partial, Replicate, Shard, ShardedTensor
from anyshard.tensor import planning
from tests.ranks import on
from tests.splits import awkward_placements, awkwardly


@pytest.mark.parametrize("shape", [(4,), (2, 2), (2, 1, 2)])
@on(4, both_transports=True)
def test_redistribution_between_any_layouts_keeps_values_and_gradients(shape):
    mesh, rng = ash.init(shape), random.Random(0)
    for _ in range(60):
        sizes = [rng.choice([0, 1, 2, 5, 7]) for _ in range(rng.randint(0, 3))]
        dense = torch.arange(float(torch.Size(sizes).numel())).view(sizes).requires_grad_()
        x = moved = awkwardly(rng, dense, mesh)
        for _ in range(3):
            pending = Partial(rng.choice(["sum", "prod", "max", "min"]))
            placements = [pending if isinstance(p, Partial) else p for p in awkward_placements(rng, sizes, shape)]
            moved = moved.redistribute(placements)
            assert list(moved.placements) == placements and moved.full_tensor().equal(dense)
        moved.full_tensor().square().sum().backward()
        assert x.grad.full_tensor().equal(2 * dense)
        assert x.grad.placements == tuple(Replicate() if isinstance(p, Partial) else p for p in x.placements)


@pytest.mark.parametrize("shape", [(4,), (2, 2)])
@on(4)
def test_distribute_takes_the_source_ranks_values(shape):
    mesh, rng = ash.init(shape), random.Random(1)
    for src in [0, 1, 2, 3] * 5:
        mine = torch.arange(35).view(5, 7).T + 100 * mesh.get_rank()
        x = ash.distribute(mine, mesh, awkward_placements(rng, mine.shape, shape), src=src)
        assert x.full_tensor().equal(torch.arange(35).view(5, 7).T + 100 * src)
    with ash.trace() as log:
        x = ash.distribute(mine, mesh, [Replicate()] * len(shape), src=None)
    x.zero_()
    assert not log.collectives and mine.any()


@on(4)
def test_from_local_joins_any_sizes_and_passes_gradients():
    mesh = ash.init()
    rank = mesh.get_rank()
    local = torch.full((3, 2 + rank), float(rank), requires_grad=True)
    x = ShardedTensor.from_local(local, mesh, [Shard(1)])
    assert x.shape == (3, 14) and x.placements == (Shard(1, (2, 3, 4, 5)),)
    assert x[0].tolist() == [0] * 2 + [1] * 3 + [2] * 4 + [3] * 5
    (x * x).mean().backward()
    assert_close(local.grad, local.detach() / 21)


@on(2)
def test_to_local_says_how_to_read_its_gradient():
    mesh = ash.init()
    for placements, expected in ((None, 3.0), ([Partial()], 6.0)):
        x = ash.distribute(torch.ones(2, requires_grad=True), mesh, [Replicate()])
        (3 * x.to_local(grad_placements=placements)).sum().backward()
        assert x.grad.tolist() == [expected] * 2


@on(3)
def test_bad_input_raises_the_same_error_on_every_rank():
    mesh = ash.init()
    odd, x = mesh.get_rank() == 2, ash.distribute(torch.ones(6), mesh, [Shard(0, (6, 0, 0))])
    other = ash.distribute(torch.ones(6), ash.init((3, 1)), [Shard(0), Replicate()])
    for message, attempt in {
        "add up to 5": lambda: ash.distribute(torch.ones(6), mesh, [Shard(0, (5, 0, 0))]),
        "negative": lambda: ash.distribute(torch.ones(6), mesh, [Shard(0, (7, 0, -1))]),
        "disagree on the shape": lambda: ash.distribute(torch.ones(6 + odd), mesh, [Shard(0)]),
        "disagree on the placements": lambda: ash.distribute(torch.ones(6, 6), mesh, [Shard(int(odd))]),
        "disagree on the kind": lambda: ash.distribute(None if odd else torch.ones(2), mesh, [Shard(0)]),
        "src is 3": lambda: ash.distribute(torch.ones(6), mesh, [Shard(0)], src=3),
        "do not fit together": lambda: ShardedTensor.from_local(torch.ones(2, 3 + odd), mesh, [Shard(0)]),
        "fit together as": lambda: ShardedTensor.from_local(torch.ones(2), mesh, [Shard(0, (1, 2, 3))]),
        "disagree on the dtype": lambda: ShardedTensor.from_local(
            torch.ones(2, dtype=torch.int64 if odd else None), mesh, [Shard(0)]
        ),
        "have no order": lambda: x.cfloat().redistribute([Partial("max")]),
        "different meshes": lambda: x + other,
        "anyshard.distribute": lambda: x == torch.ones(6),
        "plain tensor of shape": lambda: torch.cat([torch.ones(6), x]),
        "cannot be pickled": lambda: pickle.dumps(x),
        "must match": lambda: x + x[:5],
        "inconsistent tensor size": lambda: x @ x[:1],
        "non-zero size|numel": lambda: x[:0].max(),
        "ZeroDivision": lambda: x.long() // (x - 1).long(),
        "between 0 and 1": lambda: torch.nn.functional.binary_cross_entropy(x * 2, x),
        "out of bounds": lambda: x[(x * 6).long()],
        "Subtraction": lambda: x.bool() - x.bool(),
        "can't be cast": lambda: x.long().add_(0.5),
    }.items():
        with pytest.raises((TypeError, ValueError, RuntimeError, IndexError), match=message):
            attempt()
    assert (x + torch.tensor(1.0)).sum().item() == 12


@on(3)
def test_repr_shows_every_ranks_size_without_communicating():
    x = ash.distribute(torch.ones(7, 2), ash.init(), [Shard(0, (5, 0, 2))])
    with ash.trace() as log:
        text, pending = repr(x), f"{x.sum()}"
    assert (
        "shape=(7, 2)" in text and "Shard(0, sizes=(5, 0, 2))" in text and "Partial" in pending and not log.collectives
    )
    assert f"{x.sum():.1f}" == "14.0" and x.numpy().shape == (7, 2)


@on(2)
def test_parameters_survive_copies_and_casts():
    mesh, layer = ash.init(), torch.nn.Linear(3, 5, bias=False)
    layer.weight = ash.distribute(layer.weight, mesh, [Shard(0)])
    expected = layer.weight.full_tensor().double()
    twin = copy.deepcopy(layer).double()
    layer.weight.data.zero_()
    assert isinstance(twin.weight, torch.nn.Parameter) and twin.weight.to_local().dtype is torch.float64
    assert twin.weight.full_tensor().equal(expected)
    twin(ash.distribute(torch.ones(4, 3).double(), mesh, [Shard(1)])).sum().backward()
    assert twin.weight.grad.placements == twin.weight.placements and twin.weight.grad.tolist() == [[4] * 3] * 5


@on(2)
def test_a_plain_tensor_cannot_take_a_sharded_one_as_its_data():
    plain = torch.nn.Parameter(torch.ones(3))
    x = ash.distribute(torch.zeros(3), ash.init(), [Shard(0)])
    for block in (torch.enable_grad, torch.inference_mode, ash.implicit_replication):
        with block(), pytest.raises(TypeError, match="cannot become a ShardedTensor"):
            plain.data = x
    x.data = x + 2
    assert plain.tolist() == [1] * 3 and x.tolist() == [2] * 3


@pytest.mark.parametrize("shape", [(4,), (2, 2)])
@on(4)
def test_to_and_from_dtensor(shape):
    mesh, rng = ash.init(shape), random.Random(2)
    for tracked in [False, True] * 10:
        dense = torch.arange(45.0).view(5, 9).requires_grad_(tracked)
        x = awkwardly(rng, dense, mesh)
        converted = x.to_dtensor()
        back = ash.from_dtensor(converted)
        assert converted.full_tensor().equal(dense) and back.full_tensor().equal(dense)
        if tracked:
            back.square().sum().backward()
            assert x.grad.full_tensor().equal(2 * dense)


def row_norms():
    @torch.library.custom_op("example::row_norms", mutates_args=())
    def op(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return (x * weight).square().sum(-1)

    return op


@on(3)
def test_an_op_with_no_rule_warns_once_until_it_gets_one():
    op, mesh, dense = (row_norms(), ash.init(), torch.arange(8.0).view(2, 4))
    weight = ash.distribute(torch.arange(4.0), mesh, [Replicate()])
    by_rows, by_columns = (ash.distribute(dense, mesh, [Shard(dim)]) for dim in range(2))
    expected = op(dense, torch.arange(4.0)).tolist()
    with pytest.raises(NotImplementedError, match="example.row_norms"), ash.strict():
        op(by_rows, weight)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert op(by_rows, weight).tolist() == op(by_columns, weight).tolist() == expected
    assert len(caught) == 1 and "example.row_norms" in str(caught[0].message)
    for bad in ("m k -> m", "m k, k", "m k, k -> n"):
        with pytest.raises(ValueError):
            ash.register_rule(op, bad)
    ash.register_rule(op, "... k, k -> ...", reduce="sum")
    with ash.strict(), ash.trace() as log:
        results = op(by_rows, weight), op(by_columns, weight)
    assert not log.collectives and [result.tolist() for result in results] == [expected] * 2


@on(2)
def test_the_plan_cache_is_bounded():
    x = ash.distribute(torch.ones(32), ash.init(), [Shard(0)])
    with mock.patch.object(planning, "CACHE_SIZE", 16):
        for size in range(32):
            assert (x[:size] + 1).shape == (size,)
    assert len(planning.cache) <= 16


@on(2, 4)
def test_values_that_stand_for_replicas_must_be_equal():
    mesh = ash.init((2, ash.init().size() // 2))
    own = torch.tensor(mesh.get_coordinate()[0] + 1.0)
    with pytest.raises(ValueError, match="replicas that from_local gets must be equal"):
        ash.ShardedTensor.from_local(own.expand(3), mesh, [ash.Replicate(), ash.Shard(0)])
    x = ash.ShardedTensor.from_local(own.expand(3), mesh, [ash.Shard(0), ash.Replicate()])
    with ash.implicit_replication():
        assert own.repeat(6).copy_(x).equal(x.full_tensor())
        for large in torch.ones(5000, 6) * own, torch.ones(5000, 6).index_fill_(0, torch.tensor(1), own * 9):
            with pytest.raises(ValueError, match="must be the same on all ranks"):
                (x * large).full_tensor()
    for plain in own, own.long() + 10000, own.expand(6), own.expand(6) > 1:
        with ash.implicit_replication() if plain.ndim else nullcontext():
            with ash.trace() as log:
                product = x * plain
            with pytest.raises(ValueError, match="must be the same on all ranks, as for an earlier mul"):
                product.full_tensor()
            assert not log.collectives and (x * torch.ones_like(plain)).sum().item() == 9
