import copy
import io
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.data import DataLoader

import anyshard as ash
from tests.parallel.data.helpers import assert_same_gradients, pair
from tests.ranks import on
from tests.tiny import padded_batch, tiny_model, whole


@on(2)
def test_zero_sized_parameters_and_empty_batches():
    for make in (lambda: nn.Sequential(nn.Linear(10, 10), nn.Linear(10, 0)), lambda: nn.Linear(10, 0)):
        model, dense, rank = pair(make)
        for each in (model, dense):
            each(torch.ones(2, 10)).sum().backward()
        assert_same_gradients(model, dense)
        assert [p.grad.shape for p in model.parameters()][-2:] == [(0, 10), (0,)]
    for sizes in ((3, 1), (4, 0), (0, 0)):
        (model, dense, rank), x = pair(lambda: nn.Linear(3, 2)), torch.randn(sum(sizes), 3)
        model(x.split(sizes)[rank]).square().mean().backward()
        if len(x):
            dense(x).square().mean().backward()
        assert_same_gradients(model, dense)


@on(2)
def test_token_weights_and_a_rank_whose_loss_is_nan():
    model, dense, rank = pair(lambda: nn.Linear(3, 5))
    assert model.backward(model.module.bias.sum() * 0 + [0.5, 0.3][rank], weight=[100, 900][rank]) == pytest.approx(
        0.32
    )
    model.zero_grad()
    x, labels = torch.randn(2, 4, 3), torch.tensor([[-100] * 4, [1, -100, 4, 0]])
    loss = functional.cross_entropy(model(x[rank]), labels[rank])
    (expected := functional.cross_entropy(dense(x.flatten(0, 1)), labels.flatten())).backward()
    assert_close(model.backward(loss, weight=(labels[rank] >= 0).sum()), expected.detach())
    assert_same_gradients(model, dense)


@on(2)
def test_a_rank_that_runs_out_keeps_stepping():
    mesh, (model, dense, rank) = ash.init(), pair(lambda: nn.Linear(3, 2))
    data = [[torch.randn(2, 3) for _ in range(count)] for count in (3, 5)]
    optimizers = [torch.optim.AdamW(each.parameters()) for each in (model, dense)]
    for _ in range(2):
        for step, batch in enumerate(ash.lockstep(data[rank], mesh)):
            model.backward(None if batch is None else model(batch).square().mean())
            dense(torch.cat([each[step] for each in data if step < len(each)])).square().mean().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    assert optimizers[0].state_dict()["state"][0]["step"] == 10
    assert_close(
        *((each.state_dict(), optimizer.state_dict()["state"]) for each, optimizer in zip((model, dense), optimizers))
    )
    with pytest.raises(ZeroDivisionError):
        list(ash.lockstep((1 / (1 - rank * step) for step in range(3)), mesh))


@on(2)
def test_the_sampler_gives_every_sample_once():
    mesh = ash.init()
    for size, shares, counts in (
        (21, None, (11, 10)),
        (8, (3, 1), (6, 2)),
        (1, None, (1, 0)),
        (5, (0, 1), (0, 5)),
        (0, None, (0, 0)),
    ):
        sampler, orders = ash.ShardSampler(range(size), mesh, shares), []
        for epoch in range(2):
            sampler.set_epoch(epoch)
            orders.append([int(each) for each in DataLoader(range(size), sampler=sampler)])
            seen = ash.all_reduce(torch.tensor(orders[-1], dtype=torch.int64).bincount(minlength=size), mesh)
            assert len(sampler) == len(orders[-1]) == counts[mesh.get_rank()] and seen.tolist() == [1] * size
        assert size != 21 or orders[0] != orders[1]
    assert list(ash.ShardSampler(range(5), mesh, shuffle=False)) == [[0, 2, 4], [1, 3]][mesh.get_rank()]


@on(2)
def test_errors_name_their_cause_on_every_rank():
    mesh = ash.init()
    rank = mesh.get_rank()
    with pytest.raises(ValueError, match=r"1\.weight of the module: rank 0 has \(4, 3\).*rank 1 has \(0, 3\)"):
        ash.DataParallel(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 4 * (1 - rank))), mesh)
    model, x = ash.DataParallel(nn.Bilinear(2, 2, 1), mesh), torch.ones(3, 2)
    recurrent, table = ash.DataParallel(nn.GRU(2, 2), mesh), ash.DataParallel(nn.EmbeddingBag(5, 2), mesh)
    for attempt in (
        lambda: table(torch.arange(3), torch.arange(3 - rank)).norm().backward(),
        lambda: recurrent(torch.ones(5, 1 + rank, 2))[0].norm().backward(),
        lambda: (model(x, x).norm() + model(x[rank:], x[rank:]).norm()).backward(),
        lambda: sum(model(x, x).mean() for _ in range(1 + rank)).backward(),
        lambda: model.backward(model(x, x).mean(), weight=-rank),
    ):
        with pytest.raises(ValueError, match=r"model.backward\(loss, weight"):
            attempt()
    model(x, x).mean().backward()
    assert model.module.bias.grad == 1


@pytest.mark.parametrize("between", [nn.Identity, nn.BatchNorm1d])
@on(2)
def test_buckets_leave_during_backward_and_gradients_are_their_views(between):
    model, dense, _ = pair(
        lambda: nn.Sequential(*(each for _ in range(3) for each in (between(1024), nn.Linear(1024, 1024))))
    )
    x, sent = torch.randn(2, 1024, requires_grad=True), []
    with ash.trace() as log:
        hidden = x * 1
        hidden.register_hook(lambda _: sent.append(log.bytes_sent))
        model(hidden).mean().backward()
    assert sent[0] >= 2 * 4 << 20
    layer = model.module[1]
    assert layer.weight.grad.untyped_storage().data_ptr() == layer.bias.grad.untyped_storage().data_ptr()
    dense.load_state_dict(model.state_dict())
    nn.Sequential(model).load_state_dict(nn.Sequential(dense).state_dict())


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.narrow = nn.Embedding(5, 4, sparse=True), nn.Linear(4, 4).bfloat16()
        self.convolution = nn.Conv2d(2, 2, 2).double().to(memory_format=torch.channels_last)

    def forward(self, ids):
        rows = self.table(ids)
        return self.narrow(rows.bfloat16()).float().sum(1) + self.convolution(
            rows.repeat(1, 2).view(-1, 2, 2, 2).double()
        ).sum((1, 2, 3))


@on(2, both_transports=True)
def test_mixed_dtypes_thawing_dropped_passes_and_input_gradients():
    (model, dense, rank), ids = pair(Mixed), torch.tensor([0, 4, 4, 2])
    mine = ids.split((1, 3))[rank]
    for step, set_to_none in enumerate((True, False, True)):
        for each in (model.module, dense):
            each.table.requires_grad_(step != 0)
        with model.no_sync():
            model(ids[:2]).mean().backward()
        for each in (model, dense):
            each.zero_grad(set_to_none)
        torch.autograd.grad(model(ids).sum(), model.module.narrow.bias)
        model(mine).mean().backward()
        dense(ids).mean().backward()
        dense.table.weight.grad = dense.table.weight.grad.to_dense() if step else None
        assert_same_gradients(model, dense, rtol=0.02, atol=0.01)
    assert model.module.convolution.weight.grad.stride() == dense.convolution.weight.stride()
    twin = copy.deepcopy(model)
    twin.zero_grad()
    twin(mine).mean().backward()
    assert_same_gradients(twin, model)


@pytest.mark.parametrize("momentum", [0.1, None])
@on(3, both_transports=True)
def test_batch_norm_with_the_merged_batchs_statistics(momentum):
    def make():
        norms = nn.BatchNorm2d(3, momentum=momentum), nn.BatchNorm1d(12, affine=False)
        return nn.Sequential(
            nn.Conv2d(2, 3, 2), norms[0], nn.ReLU(True), nn.Flatten(), norms[1], nn.ReLU(True), nn.Linear(12, 1)
        ).double()

    model, dense, rank = pair(make)
    for sizes, style in (((4, 0, 1), "plain"), ((0, 3, 2), "absent"), ((2, 2, 1), "ignored"), ((1, 1, 1), "plain")):
        x = torch.randn(sum(sizes), 2, 3, 3).double()
        mine = x.split(sizes)[rank]
        if style == "plain":
            model(mine).square().mean().backward()
        elif style == "absent":
            model.backward(model(mine).square().mean() if len(mine) else None)
        else:
            model.backward(model(mine).square().mean() / bool(rank), weight=len(mine) * bool(rank))
        dense(x)[sizes[0] * (style == "ignored") :].square().mean().backward()
        assert_same_gradients(model, dense)
        assert_close(model.state_dict(), dense.state_dict())
    assert_close(model.eval()(x), dense.eval()(x))


@on(4, both_transports=True)
def test_on_one_axis_of_a_mesh_whose_other_axis_splits_the_model():
    mesh, dense = ash.init((2, 2), names=("dp", "tp")), tiny_model("qwen3")
    split = ash.parallelize(copy.deepcopy(dense), mesh["tp"])
    with pytest.raises(ValueError, match="spread over the mesh axis"):
        ash.DataParallel(split, mesh["tp"])
    model, ids = ash.DataParallel(split, mesh["dp"]), padded_batch()["input_ids"]
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.9) for each in (model, dense)]
    for sizes in ((2, 1), (0, 3), (1, 2)):
        mine = ids.split(sizes)[mesh["dp"].get_local_rank()]
        loss = model.backward(model(mine, labels=mine).loss if len(mine) else None)
        (expected := dense(ids, labels=ids).loss).backward()
        assert_close(loss, expected.detach())
        for each, optimizer in zip((model, dense), optimizers):
            nn.utils.clip_grad_norm_(each.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    assert_close([whole(p) for p in model.parameters()], list(dense.parameters()))


@on(2)
def test_freezing_and_thawing_between_micro_batches():
    def make():
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1)).double()
        model[0].bias.requires_grad_(False)
        return model

    (model, dense, rank), x = pair(make), torch.randn(2, 8, 3).double()
    for step, batch in enumerate(x):
        mine = batch.split((6, 2) if step else (1, 7))[rank]
        with nullcontext() if step else model.no_sync():
            model.backward(model(mine).square().mean())
        (dense(batch).square().mean() / 2).backward()
        for each in (model, dense):
            each.requires_grad_(False)(mine)
            each.requires_grad_(True)
    assert_same_gradients(model, dense)


@on(2)
def test_rows_come_from_the_forward_pass_behind_the_loss():
    (model, dense, rank), x = pair(lambda: nn.Linear(3, 1)), torch.randn(8, 3)
    mine = x.split((6, 2))[rank]
    loss = model(mine).square().flatten() @ torch.full([len(mine)], 1 / len(mine))
    model(x[:4])
    loss.backward(inputs=list(model.parameters()))
    for each in [model(mine).square().mean() for _ in range(2)]:
        model.backward(each)
    (3 * dense(x).square().mean()).backward()
    assert_same_gradients(model, dense)
    with pytest.raises(ValueError, match="weight="):
        model.module(mine).norm().backward()


@on(2)
def test_two_wrappers_in_one_graph():
    (first, dense_first, rank), (second, dense_second, _) = (pair(lambda: nn.Linear(3, 3)) for _ in range(2))
    x = torch.randn(4, 3)
    second(first(x.split((3, 1))[rank])).square().mean().backward()
    dense_second(dense_first(x)).square().mean().backward()
    assert_same_gradients(nn.ModuleList([first, second]), nn.ModuleList([dense_first, dense_second]))
    with pytest.raises(RuntimeError, match="second DataParallel"):
        first.backward(second(first(x)).mean(), weight=1 + rank)
    second.requires_grad_(False)
    first.backward(None if rank else second(first(x)).square().mean())
    dense_first.zero_grad()
    dense_second(dense_first(x)).square().mean().backward()
    assert_same_gradients(first, dense_first)


@on(2)
def test_lockstep_has_one_length_on_all_ranks_and_serves_many_epochs():
    mesh = ash.init()
    steps = ash.lockstep(range(3 - 2 * mesh.get_rank()), mesh)
    assert len(steps) == 3 and list(steps) == list(steps) == [[0, 1, 2], [0, None, None]][mesh.get_rank()]
    with pytest.raises(TypeError, match="rank 1 has no length"):
        len(ash.lockstep(iter([]) if mesh.get_rank() else [], mesh))


@on(2)
def test_one_ranks_evaluation_is_not_merged_with_anothers_training():
    mesh = ash.init()
    models = [ash.DataParallel(nn.BatchNorm1d(2), mesh) for _ in range(2)]
    for model in (models[0], models[mesh.get_rank()]):
        with torch.set_grad_enabled(mesh.get_rank() == 1), pytest.raises(RuntimeError, match=r"call eval\(\)"):
            model(torch.randn(4, 2))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@on(2)
def test_a_module_with_merged_batch_norm_can_be_scripted():
    (model, dense, _), x = pair(lambda: nn.Sequential(nn.BatchNorm1d(2))), torch.randn(3, 2)
    for module in (model.module, copy.deepcopy(model.module)):
        assert_close(torch.jit.script(module)(x), dense(x))


@pytest.mark.parametrize("shard", [False, True])
@on(2)
def test_a_gradient_that_is_kept_does_not_change_after_zero_grad(shard):
    model, _, _ = pair(lambda: nn.Linear(3, 2), shard=shard)
    kept, places = [], set()
    for keep in (lambda grad: grad, lambda grad: grad.detach(), lambda grad: grad[:1], None, None, None):
        model(torch.randn(2, 3)).square().mean().backward()
        if keep:
            kept.append((keep(model.module.weight.grad), whole(keep(model.module.weight.grad)).clone()))
        elif not shard:
            places.add(model.module.weight.grad.data_ptr())
        model.zero_grad()
    assert all(whole(grad).equal(copied) for grad, copied in kept) and len(places) == 1 - shard


class Activated(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).relu()


@on(2)
def test_batch_norms_of_other_classes_dtypes_and_copies():
    model, dense, rank = pair(lambda: nn.Sequential(nn.Linear(3, 4), Activated(4), nn.InstanceNorm1d(4)))
    x = torch.randn(8, 4, 3)
    mine, twin = x.split((6, 2))[rank], copy.deepcopy(model)
    torch.save(model.module, stream := io.BytesIO())
    model(mine)[..., 0].square().mean().backward()
    dense(x)[..., 0].square().mean().backward()
    assert_same_gradients(model, dense, atol=1e-4, rtol=1e-4)
    assert_close(twin(mine), dense(x).split((6, 2))[rank], atol=1e-4, rtol=1e-4)
    with torch.autocast("cpu"):
        assert_close(model(mine), dense(x).split((6, 2))[rank], atol=0.1, rtol=0)
    loaded = torch.load(io.BytesIO(stream.getvalue()), weights_only=False)
    for alone in (
        loaded,
        copy.deepcopy(model.module),
        ash.DataParallel(model.module, ash.init(), sync_batch_norm=False),
    ):
        assert_close(alone(mine), dense(mine))
