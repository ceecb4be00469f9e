import pytest
import torch

import anyshard as ash
from anyshard.distributed import context_of
from tests.ranks import on

DTYPES = [
    torch.float32,
    torch.float64,
    torch.bfloat16,
    torch.float16,
    torch.int64,
    torch.int16,
    torch.uint8,
    torch.bool,
    torch.complex64,
]


def values(rank, count, dtype):
    return ((torch.arange(count) * (rank + 2) + rank) % 4).to(dtype)


@on(1, 2, 3, both_transports=True)
def test_all_reduce_of_every_dtype_op_and_size():
    mesh = ash.init()
    for dtype in DTYPES:
        for op, reduce in {"sum": torch.sum, "prod": torch.prod, "max": torch.amax, "min": torch.amin}.items():
            for count in (0, 1, 7, 70_001) if not (dtype.is_complex and op in ("max", "min")) else ():
                expected = reduce(torch.stack([values(rank, count, dtype) for rank in range(mesh.size())]), 0)
                found = ash.all_reduce(values(mesh.get_rank(), count, dtype), mesh, op)
                assert found.equal(expected.to(dtype)), (dtype, op, count)


@on(3, both_transports=True)
def test_all_reduce_keeps_nan_and_writes_through_strides():
    mesh = ash.init()
    for op in ("max", "min"):
        for odd in range(3):
            assert ash.all_reduce(torch.tensor(float("nan") if mesh.get_rank() == odd else 1.0), mesh, op).isnan()
    base = torch.ones(4, 6)
    ash.all_reduce(base[:, ::2].T, mesh)
    assert base.equal(torch.tensor([3.0, 1.0]).repeat(4, 3))


@on(4, both_transports=True)
def test_all_reduce_over_a_mesh_or_one_axis():
    mesh = ash.init((2, 2), names=("dp", "tp"))
    rank = mesh.get_rank()
    assert ash.all_reduce(torch.tensor(rank), mesh) == 6
    assert ash.all_reduce(torch.tensor(rank), mesh["tp"]) == (1 if rank < 2 else 5)
    with pytest.raises(ValueError, match="does not fit the 4 running"):
        ash.init((2, 3))


@pytest.mark.parametrize("counts", [(5, 0, 2), (0, 0, 0), (1, 1, 1), (700_001, 0, 1_300_003)])
@on(3, both_transports=True)
def test_uneven_collectives(counts):
    (group,) = context_of(ash.init()).groups
    me, everyone = group.rank, range(3)
    for dtype in (torch.float32, torch.int16):
        gathered = group.all_gather(values(me, counts[me], dtype), counts)
        assert gathered.equal(torch.cat([values(rank, counts[rank], dtype) for rank in everyone]))
        wholes = [values(rank, sum(counts), dtype) for rank in everyone]
        assert group.reduce_scatter(wholes[me], counts).equal(sum(wholes).split(counts)[me])
        exchanged = group.all_to_all(wholes[me], counts, [counts[me]] * 3)
        assert exchanged.equal(torch.cat([whole.split(counts)[me] for whole in wholes]))
        group.broadcast(mine := wholes[me].clone(), 2)
        assert mine.equal(wholes[2])


@on(3, both_transports=True)
def test_an_error_on_one_rank_is_raised_on_all():
    ranks = context_of(ash.init())
    with pytest.raises(FileNotFoundError, match="only here"), ranks.shared_errors():
        if ranks.rank == 2:
            raise FileNotFoundError("only here")
    with pytest.raises(ValueError, match="disagree on the size: rank 0 has 0, rank 2 has 1"):
        ranks.require_same("the size", ranks.rank // 2)


@on(2, both_transports=True)
def test_trace_names_the_op_and_counts_bytes():
    mesh = ash.init()
    x = ash.distribute(torch.ones(4, 10), mesh, [ash.Shard(0, (3, 1))])
    with ash.trace() as log:
        ash.all_reduce(torch.ones(5), mesh)
        x.sum(0).exp()
        x.full_tensor()
    assert [(c.op, c.kind) for c in log.collectives] == [
        ("", "all_reduce"),
        ("aten.exp.default", "all_reduce"),
        ("full_tensor", "all_gather"),
    ]
    assert log.bytes_sent == 20 + 40 + x.to_local().nbytes
    assert "aten.exp.default" in str(log) and str(log).splitlines()[-1].endswith(str(log.bytes_sent))


@on(2, both_transports=True)
def test_a_tensor_with_freed_storage_raises():
    for tensor in (torch.ones(9), torch.ones(9, 9).T):
        tensor.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="freed"):
            ash.all_reduce(tensor, ash.init())
