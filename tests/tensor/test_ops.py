"""What ops on sharded tensors give, and what they send."""

import random
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import anyshard as ash
from anyshard import Replicate, Shard
from tests.ranks import on
from tests.splits import awkwardly


def sharded(dense, dim=0, sizes=None):
    return ash.distribute(dense, ash.init(), [Replicate() if dim is None else Shard(dim, sizes)], src=None)


def whole(tree):
    return tree_map_only(ash.ShardedTensor, lambda x: x.full_tensor(), tree)


@contextmanager
def sending_at_most(nbytes):
    with ash.strict(), ash.trace() as log:
        yield
    assert log.bytes_sent <= nbytes and (nbytes or not log.collectives), str(log)


@on(2)
def test_small_cases_on_two_ranks():
    assert sharded(torch.arange(12.0).view(3, 4)).mean().item() == pytest.approx(5.5)
    assert F.mse_loss(sharded(torch.tensor([1.0, 2, 6])), sharded(torch.zeros(3))).item() == pytest.approx(41 / 3)
    x = sharded(torch.tensor([10, 5, 3, 8]))
    assert x.argmax() == 0 and [each.item() for each in x.max(0)] == [10, 0]
    assert (sharded(torch.arange(10.0)).sum() + 10).item() == 55
    x, layer = sharded(torch.arange(8)), torch.nn.Linear(8, 4)
    layer.weight, layer.bias, batch = (
        sharded(layer.weight, None),
        sharded(layer.bias, None),
        sharded(torch.ones(2, 5, 8), 1),
    )
    with sending_at_most(0):
        parts, y = x.split([3, 0, 5]), layer(batch)
        parts[2].zero_()
    assert [part.placements[0].sizes for part in parts] == [(3, 0), (0, 0), (1, 4)]
    assert x.tolist() == [0, 1, 2, 0, 0, 0, 0, 0] and (y.shape, y.placements) == ((2, 5, 4), (Shard(1, (3, 2)),))


@on(4)
def test_small_cases_on_four_ranks():
    assert sharded(torch.arange(5.0)).var().item() == 2.5
    x = sharded(torch.tensor([-3.0, -1]), 0, (1, 1, 0, 0))
    assert (x.max().item(), x.norm(float("inf")).item()) == (-1, 3)
    x = sharded(torch.ones(6, 256), 0, (2, 2, 2, 0))
    with sending_at_most(0):
        assert x.view(-1).placements == (Shard(0, (512, 512, 512, 0)),)
    dense = torch.arange(96).view(12, 8)
    assert whole(sharded(dense, 1).view(16, 6)).equal(dense.view(16, 6))
    for dim in range(2):
        product = torch.addmm(sharded(torch.arange(4.0)), sharded(torch.ones(12, 0), dim), sharded(torch.ones(0, 4)))
        assert product.tolist() == [[0, 1, 2, 3]] * 12
    table = torch.arange(6.0).view(3, 2)
    for dim in (None, 0):
        assert whole(F.embedding(sharded(torch.tensor([2, 0]), dim), sharded(table))).equal(table[[2, 0]])
        for table_dim in (None, 0, 1):
            with pytest.raises(IndexError, match="out of"):
                F.embedding(sharded(torch.tensor([1, 3]), dim), sharded(table, table_dim))


VIEWS = [
    lambda x: x.split([2, 0, 4])[2],
    lambda x: x.chunk(4, 1)[1],
    lambda x: x.narrow(0, 1, 4),
    lambda x: x[1::2, -5:],
    lambda x: x.T,
    lambda x: x[4],
    lambda x: x[:, 3],
    lambda x: x.view(-1),
    lambda x: x.view(1, 6, 1, 8).squeeze(),
    lambda x: x.unbind(1)[7],
    lambda x: x.reshape(-1).reshape(6, 8)[2:].T[1:],
    lambda x: x.detach()[5:1],
]
COPIES = [
    lambda x: torch.cat([x, x[1:] * 2]),
    lambda x: torch.cat([x, -x], 1),
    lambda x: torch.stack([x, x]),
    lambda x: x.flip(0, 1),
    lambda x: x.expand(3, 6, 8),
    lambda x: x[:1].expand(4, 8),
    lambda x: x.roll((2, 3), (0, 1)),
    lambda x: x.repeat(2, 3),
    lambda x: F.pad(x, (1, 2, -1, 3)),
    lambda x: x.T.reshape(-1),
    lambda x: x.tril(),
    torch.zeros_like,
    lambda x: x.new_ones(6, 8),
]


@pytest.mark.parametrize(("dim", "sizes"), [(0, (5, 0, 1)), (1, (0, 3, 5))])
@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode])
@on(3)
def test_rearranging_sends_nothing_and_views_are_views(dim, sizes, mode):
    for function in VIEWS + COPIES:
        dense = torch.arange(48.0).view(6, 8)
        x = sharded(dense, dim, sizes)
        with mode():
            with sending_at_most(0):
                results = function(x), function(dense)
                for result in results if function in VIEWS else ():
                    result.add_(100)
            assert_close(whole((results[0], x)), (results[1], dense))


GATHERED_VIEWS = [
    lambda x: x[2, 3],
    lambda x: x.view(8, 6),
    lambda x: x.view(4, 12)[1:, 5],
    lambda x: x.diagonal(1),
    lambda x: x.view(16, 3).T.diagonal()[1],
    lambda x: x[:, ::2].view(-1),
    lambda x: x.unfold(1, 2, 3),
    lambda x: x.T.diagonal(),
]


@on(4)
def test_a_random_program_of_views_and_writes_keeps_every_alias_right():
    rng = random.Random(0)
    writes = [
        lambda x: x.add_(1),
        lambda x: x.mul_(-2),
        lambda x: x.fill_(3),
        lambda x: x.copy_(x * x % 7),
        lambda x: torch.neg(x + 1, out=x),
    ]
    for mesh in [ash.init(), ash.init((2, 2))] * 15:
        dense = torch.arange(48.0).view(6, 8)
        x = awkwardly(rng, dense, mesh)
        pairs = [(x, dense)] + [(view(x), view(dense)) for view in rng.sample(VIEWS, 2) + rng.sample(GATHERED_VIEWS, 2)]
        for _ in range(5):
            write = rng.choice(writes)
            for each in rng.choice(pairs):
                write(each)
            assert_close(whole((pair := rng.choice(pairs))[0]), pair[1])
        assert_close(*whole(list(zip(*pairs))))


@on(3)
def test_gradients_pass_through_writes_to_views():
    def program(x):
        y = x * 1
        y[1:3, 2] += x[0, :2].sigmoid()
        y.view(8, 6)[3].mul_(3)
        y[y > 2] = 0
        y.t_()
        return (y * y).sum()

    rng, dense = random.Random(0), torch.linspace(-3, 3, 48).view(6, 8).requires_grad_()
    (expected,) = torch.autograd.grad(program(dense), dense, create_graph=True)
    for _ in range(8):
        x = awkwardly(rng, dense, ash.init())
        (found,) = torch.autograd.grad(program(x), x, create_graph=True)
        assert_close(whole(found), expected)
        assert_close(
            whole(torch.autograd.grad(found.sum(), x)), torch.autograd.grad(expected.sum(), dense, retain_graph=True)
        )


@on(3)
def test_conjugates_are_views_too():
    dense = torch.complex(torch.arange(6.0), torch.ones(6))
    x = sharded(dense)
    for each in (x, dense):
        conjugate = each.conj()
        each.mul_(2j)
        conjugate.imag[1:].add_(1)
    assert_close(whole((x, x.conj() * x, x.conj() @ x)), (dense, dense.conj() * dense, dense.conj() @ dense))


REDUCTIONS = [
    torch.sum,
    torch.mean,
    torch.prod,
    torch.max,
    torch.min,
    torch.argmax,
    torch.argmin,
    torch.amax,
    torch.any,
    torch.all,
    torch.var,
    torch.std_mean,
    torch.logsumexp,
    torch.linalg.vector_norm,
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@on(3)
def test_reductions_exchange_partial_results_only(dtype):
    dense = (1 + torch.randn(2, 3000, generator=torch.Generator().manual_seed(0)) / 100).to(dtype)
    x = sharded(dense, 1, (2999, 0, 1))
    along = [lambda x, f=f, keep=keep: f(x, dim=1, keepdim=keep) for f in REDUCTIONS for keep in (False, True)]
    along += [
        lambda x: x.softmax(1),
        lambda x: x.log_softmax(1),
        lambda x: x.cumsum(1),
        lambda x: F.layer_norm(x, (3000,)),
    ]
    along += [lambda x: x.norm(p=3), torch.argmax, torch.mean, lambda x: (x > 1).nonzero(), lambda x: x[x > 1]]
    for number, function in enumerate(along):
        with sending_at_most(100):
            found = function(x)
        expected = function(dense.double() if number in (4, 5) else dense)  # torch's bf16 product loses every digit
        tolerance = {"rtol": 1e-4, "atol": 1e-4} if dtype is torch.float32 else {}
        assert_close(whole(found), expected, check_dtype=number not in (4, 5), **tolerance)


@on(3)
def test_extreme_values_in_reductions():
    nan, inf = float("nan"), float("inf")
    for values in (
        [1, nan, 3, nan],
        [-inf] * 4,
        [inf, 1, inf, 2],
        [2, 7, 7, 1],
        [1e7, 1e7 + 1, 1e7 + 2, 1e7 + 4],
        [0, 0, inf, -inf],
    ):
        dense = torch.tensor(values, dtype=torch.float32)
        for sizes in ((1, 0, 3), (0, 2, 2)):
            for function in [*REDUCTIONS, torch.softmax, torch.cumsum]:
                if function is not torch.std_mean or dense.isfinite().all():
                    assert_close(
                        whole(function(sharded(dense, 0, sizes), dim=0)),
                        function(dense.double(), dim=0),
                        rtol=1e-6,
                        atol=1e-6,
                        check_dtype=False,
                        equal_nan=True,
                        msg=f"{function} {values}",
                    )


@pytest.mark.parametrize(("dim", "sizes"), [(0, (4, 0, 1)), (1, (0, 1999, 1))])
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}, {"reduction": "none"}])
@on(3)
def test_cross_entropy_over_a_sharded_batch_or_vocabulary(dim, sizes, options):
    torch.manual_seed(0)
    logits, weight, labels = (
        torch.randn(5, 2000, requires_grad=True),
        torch.rand(2000),
        torch.tensor([3, 1999, -100, 0, -100]),
    )
    x = sharded(logits, dim, sizes)
    with sending_at_most(1000):
        loss = F.cross_entropy(x, sharded(labels, None), sharded(weight, None), **options)
        loss.sum().backward()
    expected = F.cross_entropy(logits, labels, weight, **options)
    expected.sum().backward()
    assert_close(whole((loss, x.grad)), (expected, logits.grad))


@pytest.mark.parametrize(("dim", "kv_sizes"), [(0, (0, 2, 1)), (1, (2, 0, 1))])
@on(3)
def test_grouped_attention_by_batch_or_heads(dim, kv_sizes):
    torch.manual_seed(0)
    dense = [torch.randn(3, heads, 5, 8, requires_grad=True) for heads in (9, 3, 3)]
    inputs = [sharded(x, dim, [size * x.shape[dim] // 3 for size in kv_sizes]) for x in dense]
    with sending_at_most(0):
        outputs = [F.scaled_dot_product_attention(*each, is_causal=True, enable_gqa=True) for each in (inputs, dense)]
        for output in outputs:
            output.square().sum().backward()
    assert_close(whole([outputs[0], *(x.grad for x in inputs)]), [outputs[1], *(x.grad for x in dense)])


@on(4)
def test_random_ops_agree_between_replicas_and_differ_between_shards():
    mesh = ash.init((2, 2))
    x = ash.distribute(torch.ones(400), mesh, [Shard(0), Replicate()])
    for draw in (
        torch.rand_like,
        torch.randn_like,
        F.dropout,
        lambda x: x.clone().uniform_(),
        lambda x: (x / 2).bernoulli(),
    ):
        torch.manual_seed(mesh.get_rank())
        first, second = draw(x).full_tensor(), draw(x).full_tensor()
        assert ash.all_reduce(first.clone(), mesh, "max").equal(first)
        assert not first[:200].equal(first[200:]) and not first.equal(second)
    torch.manual_seed(0)
    ash.distribute(torch.ones(9), mesh, [Shard(0, (9, 0)), Replicate()]).normal_()
    following = torch.rand(3)
    assert ash.all_reduce(following.clone(), mesh, "max").equal(following)


@on(3)
def test_in_place_and_out_forms_keep_the_destinations_layout():
    rng, mesh, a, b = random.Random(0), ash.init(), torch.arange(25.0).view(5, 5), torch.eye(5) + 1
    forms = [
        lambda out, x: out.add_(x),
        lambda out, x: out.addmm_(x, x),
        lambda out, x: torch.mm(x, x, out=out),
        lambda out, x: out.copy_(x[0]),
        lambda out, x: torch.cumsum(x, 0, out=out),
        lambda out, x: out.masked_fill_(x > 1, 7),
        lambda out, x: torch.cat([x[:2], x[2:]], out=out),
        lambda out, x: out.index_add_(0, x[0].long(), x),
        lambda out, x: out.__setitem__(([0, 3], slice(1, 3)), x[:2, :2]) or out,
    ]
    for form in forms * 5:
        out, x = awkwardly(rng, a, mesh), awkwardly(rng, b, mesh)
        before = out.placements
        assert form(out, x) is out and out.placements == before
        assert_close(whole(out), form(a.clone(), b))
    values, indices = sharded(torch.empty(0)), sharded(torch.empty(0, dtype=torch.int64))
    torch.max(sharded(a), 0, out=(values, indices))
    assert_close(whole((values, indices)), tuple(a.max(0)))
