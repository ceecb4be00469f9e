"""What `shard=True` adds. The property test in test_random_training.py covers both ways."""

import copy
import weakref
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM

import anyshard as ash
from tests.parallel.data.helpers import assert_same_gradients, pair, wholes
from tests.ranks import mesh_on_hosts, on, saved_for_all
from tests.tiny import padded_batch, tiny_model, whole


def layers():
    return nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(6))).double()


def local_elements(tensors):
    return sum(each.to_local().numel() for each in tensors if isinstance(each, ash.ShardedTensor))


def train_beside(model, dense, rank, splits, **options):
    ids = padded_batch()["input_ids"]
    optimizers = [torch.optim.AdamW(each.parameters(), lr=0.01, eps=1e-4, **options) for each in (model, dense)]
    for sizes in splits:
        mine = ids.split(sizes)[rank]
        loss = model.backward(model(mine, labels=mine, use_cache=False).loss if len(mine) else None)
        (expected := dense(ids, labels=ids).loss).backward()
        assert_close(loss, expected.detach())
        for each, optimizer in zip((model, dense), optimizers):
            nn.utils.clip_grad_norm_(each.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    assert_close(wholes(model.state_dict()), dense.state_dict(), atol=1e-4, rtol=1e-4)
    return optimizers[0]


@pytest.mark.parametrize("reentrant", [None, False, True])
@on(2)
def test_a_tied_transformer_trains_with_state_in_the_given_shares(reentrant):
    mesh, dense = ash.init(), tiny_model().train()
    module = copy.deepcopy(dense)
    if reentrant is not None:
        module.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model = ash.DataParallel(module, mesh, shard=True, shares=(3, 1))
    assert module.lm_head.weight is module.model.embed_tokens.weight
    optimizer = train_beside(model, dense, mesh.get_rank(), [(2, 1), (3, 0), (0, 3)], fused=bool(reentrant))
    moments = [state["exp_avg"] for state in optimizer.state.values()]
    for tensors in (model.parameters(), moments):
        assert local_elements(tensors) / dense.num_parameters() == pytest.approx((0.75, 0.25)[mesh.get_rank()], 0.02)


@on(2)
def test_blocks_are_gathered_ahead_and_freed_after_their_use():
    model, dense, _ = pair(layers, shard=True)
    storages, most_alive, gathers_before_use = [], [], []

    def look(layer, args):
        storages.append(weakref.ref(layer.weight.untyped_storage()))
        gathers_before_use.append(log.bytes_sent // (8 * 17 * 8))
        most_alive.append(sum(each() is not None for each in storages))

    for block in model.module:
        block[0].register_forward_pre_hook(look)
    x = torch.randn(2, 16).double()
    with ash.trace() as log:
        loss = model(x).sum()
    assert max(most_alive) <= 2 and not any(each() for each in storages)
    assert all(count >= min(index + 2, 6) - 1 for index, count in enumerate(gathers_before_use))
    loss.backward()
    dense(x).sum().backward()
    assert_same_gradients(model, dense)


class Wandering(nn.Module):
    """Reads parameters outside their modules, and runs its layers in any order."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))
        self.recurrent, self.norm = nn.GRU(4, 4), nn.BatchNorm1d(4)
        self.scale, self.shift = nn.Parameter(torch.tensor(2.0)), nn.Parameter(torch.randn(4))
        self.double()

    def forward(self, x, order):
        x = self.norm(x)
        for index in order:
            x = self.layers[index](x).tanh()
        return self.recurrent(x[None] @ self.layers[0].weight.T)[0][0] * self.scale + self.shift


@on(3, both_transports=True)
def test_ranks_run_different_layers_and_numbers_of_passes():
    (model, dense, rank), x = pair(Wandering, shard=True, shares=(1, 0, 2)), torch.randn(3, 2, 4).double()
    passes = [[(0, 1, 2, 3)], [(3, 1), (), (2, 2)], [(1,), (3, 0)]]
    model.eval(), dense.eval()
    for order in passes[rank]:
        with nullcontext() if order is passes[rank][-1] else model.no_sync():
            model.backward(model(x[rank], order).square().mean(), weight=2)
    losses = [dense(x[each], order).square().mean() for each in range(3) for order in passes[each]]
    torch.stack(losses).mean().backward()
    assert_same_gradients(model, dense)


@on(3)
def test_batch_norm_and_hosts():
    mesh, x = mesh_on_hosts("aab"), torch.randn(5, 4, generator=torch.Generator().manual_seed(0)).double()
    torch.manual_seed(0)
    dense = Wandering()
    model = ash.DataParallel(copy.deepcopy(dense), mesh, shard=True)
    mine = x.split((3, 0, 2))[mesh.get_rank()]
    model.backward(model(mine, (1, 2)).square().mean() if len(mine) else None, len(mine))
    dense(x, (1, 2)).square().mean().backward()
    assert_same_gradients(model, dense)
    assert_close(wholes(model.state_dict()), dense.state_dict())


@on(2)
def test_evaluating_and_generating_while_a_rank_has_nothing_to_do():
    mesh, dense, ids = ash.init(), tiny_model(), padded_batch()["input_ids"][:1]
    model = ash.DataParallel(copy.deepcopy(dense), mesh, shard=True)
    for length in ash.lockstep([[2, 5, 3], [4]][mesh.get_rank()], mesh):
        if length is not None:
            with torch.inference_mode(length > 3):
                assert_close(*(each.generate(ids, max_new_tokens=length) for each in (model.module, dense)))


@on(2)
def test_dropped_passes_thawing_copies_and_input_gradients():
    (model, dense, rank), x = pair(layers, shard=True), torch.randn(4, 16).double().requires_grad_()
    mine = x.split((1, 3))[rank]
    for step, set_to_none in enumerate((True, False, True)):
        for each in (model.module, dense):
            each[2].requires_grad_(step != 0)
        with model.no_sync():
            model(x[:2]).mean().backward()
        for each in (model, dense):
            each.zero_grad(set_to_none)
        for each, rows in ((model, mine), (dense, x)):
            (slope,) = torch.autograd.grad(each(rows).sum(), rows, create_graph=True)
            (each(rows).mean() + slope.square().mean()).backward()
        assert_same_gradients(model, dense)
    twin = copy.deepcopy(model)
    for each, rows in ((twin, mine), (dense, x)):
        each.zero_grad()
        each(rows).mean().backward()
    assert_same_gradients(twin, dense)


@on(2)
def test_bfloat16_compute_over_float32_state():
    (model, dense, rank), x = (
        pair(lambda: layers().float(), shard=True, compute_dtype=torch.bfloat16),
        torch.randn(2, 16),
    )
    output, narrow = model(x[rank][None]), dense.bfloat16()
    assert output.equal(narrow(x[rank][None].bfloat16()))
    output.float().sum().backward()
    by_row = [torch.autograd.grad(narrow(row[None].bfloat16()).float().sum(), narrow.parameters()) for row in x]
    expected = [(first.float() + second.float()) / 2 for first, second in zip(*by_row)]
    assert_close([whole(each.grad) for each in model.parameters()], expected)


@on(2)
def test_a_meta_model_starts_the_same_on_any_shares():
    mesh, states = ash.init(), []
    for shares in ((1, 0), (2, 3)):
        with torch.device("meta"):
            plain, transformer = layers(), AutoModelForCausalLM.from_config(tiny_model().config)
        torch.manual_seed(mesh.get_rank())
        models = [ash.DataParallel(each, mesh, shard=True, shares=shares) for each in (plain, transformer)]
        states.append([wholes(each.state_dict()) for each in models])
    assert_close(*states, rtol=0, atol=0)
    torch.manual_seed(0)
    built = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16, dtype=torch.float64), nn.Tanh()) for _ in range(6)))
    assert_close(states[0][0], built.state_dict())
    dense = tiny_model()
    dense.load_state_dict(states[0][1])
    assert dense.model.layers[1].mlp.up_proj.weight.std().item() == pytest.approx(0.02, 0.1)
    train_beside(models[1], dense, mesh.get_rank(), [(1, 2)])


@on(2)
def test_a_parents_init_and_a_tie_do_not_depend_on_the_shares():
    mesh, states = ash.init(), []
    for shares in ((1, 0), (2, 3)):
        with torch.device("meta"):
            module = nn.Sequential(
                nn.Embedding(5, 8, padding_idx=0), nn.Transformer(8, 2, 1, 1, 16, batch_first=True), nn.Linear(8, 5)
            )
        module[2].weight = module[0].weight
        torch.manual_seed(mesh.get_rank())
        states.append(wholes(ash.DataParallel(module, mesh, shard=True, shares=shares).state_dict()))
    assert_close(*states, rtol=0, atol=0)
    assert not states[0]["0.weight"][0].any()
    module = nn.Linear(2, 2, device="meta")
    module.register_buffer("mask", torch.ones(2, dtype=torch.bool, device="meta"))
    with pytest.raises(ValueError, match="mask is on the meta device"):
        ash.DataParallel(module, mesh, shard=True)


@on(2)
def test_under_a_checkpoint_and_other_hooks_on_saved_tensors():
    (model, dense, rank), x = pair(layers, shard=True), torch.randn(2, 16).double().requires_grad_()
    checkpoint(model, x[rank][None], use_reentrant=False).square().mean().backward()
    with torch.autograd.graph.save_on_cpu():
        loss = model(x[rank][None]).square().mean()
    loss.backward()
    (2 * dense(x).square().mean()).backward()
    assert_same_gradients(model, dense)


@on(2)
def test_batch_norm_keeps_its_dtype():
    model, dense, _ = pair(
        lambda: nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)), shard=True, compute_dtype=torch.bfloat16
    )
    dense[0].bfloat16()
    assert model(x := torch.randn(5, 3)).equal(dense(x.bfloat16()))


@pytest.mark.parametrize("from_folder", [False, True])
@on(4)
def test_beside_an_axis_that_splits_the_model(from_folder, tmp_path):
    mesh, dense = ash.init((2, 2), names=("dp", "tp")), tiny_model("qwen3", num_key_value_heads=3)
    if from_folder:
        folder = saved_for_all(dense, tmp_path / "in")
        split = ash.from_pretrained(folder, mesh["tp"], shares=(2, 1), data_mesh=mesh["dp"], data_shares=(1, 2))
    else:
        split = ash.parallelize(copy.deepcopy(dense), mesh["tp"])
    model = ash.DataParallel(split, mesh["dp"], shard=True)
    own = local_elements(model.parameters())
    shares = (1 / 3, 2 / 3) if from_folder else (0.5, 0.5)
    of_axis = ash.all_reduce(torch.tensor(own), mesh["dp"]).item()
    assert (
        own / of_axis == pytest.approx(shares[mesh["dp"].get_local_rank()], 0.15) and of_axis < dense.num_parameters()
    )
    train_beside(model, dense, mesh["dp"].get_local_rank(), [(2, 1), (0, 3)])
    split.save_pretrained(tmp_path / "out")
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict(), wholes(model.state_dict()))


@on(2)
def test_from_a_folder_through_a_checkpoint_to_a_plain_folder(tmp_path):
    mesh, dense = ash.init(), tiny_model()
    folder = saved_for_all(dense, tmp_path / "in")
    module = ash.from_pretrained(folder, data_mesh=mesh, data_shares=(0, 1))
    assert local_elements(module.parameters()) == mesh.get_rank() * dense.num_parameters()
    with pytest.raises(ValueError, match="pass shard=True"):
        ash.DataParallel(module, mesh)
    model = ash.DataParallel(module, mesh, shard=True)
    optimizer = train_beside(model, dense, mesh.get_rank(), [(2, 1)])
    ash.save_sharded([model, optimizer], tmp_path / "state")
    other = ash.DataParallel(tiny_model(seed=1), mesh, shard=True, shares=(2, 1))
    _, resumed = ash.load_sharded(tmp_path / "state", [other, torch.optim.AdamW(other.parameters())])
    assert_close(*(wholes(each.state_dict()["state"]) for each in (resumed, optimizer)))
    other.module.save_pretrained(tmp_path / "out")
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict(), wholes(model.state_dict()))


@on(2)
def test_what_cannot_be_right_is_refused():
    mesh, x = ash.init(), torch.ones(2, 16).double()
    for options in ({"shares": (1, 1)}, {"compute_dtype": torch.bfloat16}, {"shard": True, "shares": (0, 0)}):
        with pytest.raises(ValueError, match="shard=True|one must be positive"):
            ash.DataParallel(layers(), mesh, **options)
    with pytest.raises(ValueError, match="0 is on the meta device, and nothing initializes it"):
        ash.DataParallel(nn.ParameterList([torch.empty(3, device="meta")]), mesh, shard=True)
    early = torch.optim.SGD((module := layers()).parameters())
    model = ash.DataParallel(module, mesh, shard=True)
    with pytest.raises(RuntimeError, match="make the optimizer after"):
        early.step()
    with pytest.raises(ValueError, match="assign=True would replace"):
        model.load_state_dict(layers().state_dict(), assign=True)
    with pytest.raises(ValueError, match="is a DTensor: leave out fully_shard"):
        ash.DataParallel(fully_shard(nn.Linear(4, 4), mesh=mesh), mesh, shard=True)
    with pytest.raises(RuntimeError, match="outside the module's forward"):
        model.backward(model(x).sum() + module[0][0].weight.square().sum())
    with pytest.raises(RuntimeError, match="autograd.grad cannot"):
        torch.autograd.grad(model(x).sum(), module[0][0].weight)
    for spoil in (lambda output: output.mul_(2), lambda _: nn.init.zeros_(module[3][0].weight)):
        spoil(output := model(x))
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            model.backward(output.sum())
    with pytest.raises(RuntimeError, match="has written to a parameter"):
        ash.DataParallel(nn.Embedding(4, 2, max_norm=0.1), mesh, shard=True)(torch.arange(4))


class Clamping(nn.Linear):
    def forward(self, x):
        self.write(self.weight)
        return super().forward(x)


@on(2)
def test_values_that_would_be_lost_are_refused():
    mesh = ash.init()
    skipped_on_meta = nn.init.trunc_normal_, nn.init.orthogonal_, lambda weight: nn.init.sparse_(weight, 0.5)
    for write in (nn.init.zeros_, lambda weight: weight.data.normal_(), *skipped_on_meta):
        with torch.device("meta"):
            module = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        write(module[1].weight)
        with pytest.raises(ValueError, match="1.weight was given values on the meta device"):
            ash.DataParallel(module, mesh, shard=True)
    with torch.device("meta"):
        module = nn.Sequential(nn.Linear(2, 2))
    module.reset_parameters = lambda: module[0].weight.data.zero_()
    module.reset_parameters()
    assert not whole(ash.DataParallel(module, mesh, shard=True).module[0].weight).any()
    with torch.device("meta"), mock.patch("anyshard._torch.meta_writes._writes_by_storage", {}):
        module = nn.Linear(2, 2)  # as if it were built before the mesh
    with pytest.warns(UserWarning, match="before anyshard.init"):
        ash.DataParallel(module, mesh, shard=True)
    for write in (lambda weight: weight.data.clamp_(0, 0), lambda weight: setattr(weight, "data", weight.data * 2)):
        (module := Clamping(2, 2)).write = write
        with pytest.raises(RuntimeError, match="has written to a parameter"):
            ash.DataParallel(module, mesh, shard=True)(torch.ones(1, 2))
