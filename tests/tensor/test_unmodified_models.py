"""Models that know nothing of ranks, on a ragged batch, sequence or height, with dropout on."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import anyshard as ash
from anyshard import Replicate, Shard
from tests.marks import slow_except
from tests.ranks import on
from tests.tiny import padded_batch, tiny_model, whole

DROPOUT = {
    "llama": {"attention_dropout": 0.2},
    "gpt2": {"resid_pdrop": 0.2, "attn_pdrop": 0.2, "embd_pdrop": 0.2},
}


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.SiLU(), nn.Dropout(0.2))
        self.second = nn.Sequential(
            nn.MaxPool2d(2), nn.Conv2d(4, 6, 3, padding=1), nn.BatchNorm2d(6), nn.Dropout2d(0.2)
        )
        self.bottom = nn.Sequential(nn.Conv2d(6, 6, 3, 2, 1, padding_mode="reflect"), nn.ConvTranspose2d(6, 2, 2, 2))
        self.last = nn.Conv2d(12, 3, 1)

    def forward(self, x):
        first = self.first(x)
        second = self.second(first)
        joined = F.interpolate(torch.cat([second, self.bottom(second)], 1), scale_factor=2, mode="bilinear")
        return F.mse_loss(self.last(torch.cat([first, joined], 1)), x * torch.linspace(0, 1, x.shape[2])[:, None])


def assert_trains_alike(dense, model, loss_of, plain, sharded):
    """Two steps, after which the weights, the buffers and the generator are those of one process."""
    outcomes = []
    for module, inputs in ((dense, plain), (model, sharded)):
        torch.manual_seed(1)
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9)
        for _ in range(2):
            optimizer.zero_grad()
            with ash.implicit_replication(), ash.strict():
                loss = loss_of(module, inputs)
                loss.backward()
            optimizer.step()
        outcomes.append(
            [whole(loss), {name: whole(x) for name, x in module.state_dict().items()}, torch.get_rng_state()]
        )
    assert_close(outcomes[1], outcomes[0], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("family", slow_except(DROPOUT, "llama"))
@on(3)
def test_language_models(family):
    mesh, batch = ash.init(), padded_batch()
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    unpadded = dict.fromkeys(["input_ids", "labels"], batch["input_ids"])
    untrained = tiny_model(family, **DROPOUT[family])
    for shard in (Shard(0, (2, 0, 1)), Shard(1, (4, 0, 3))):
        for plain, is_training in ((batch, True), (unpadded, True), (batch, False)):
            dense = copy.deepcopy(untrained).train(is_training)
            model = ash.replicate(copy.deepcopy(dense), mesh)
            sharded = {name: ash.distribute(x, mesh, [shard]) for name, x in plain.items()}
            assert_trains_alike(dense, model, lambda module, inputs: module(**inputs).loss, plain, sharded)
    assert model.lm_head.weight is model.get_input_embeddings().weight


@pytest.mark.parametrize("shard", [Shard(0, (2, 0, 1)), Shard(2, (9, 0, 7)), Shard(2, (1, 12, 3))])
@on(3)
def test_a_unet(shard):
    mesh = ash.init()
    torch.manual_seed(0)
    dense, x = UNet(), torch.randn(3, 3, 16, 12)
    model = ash.replicate(copy.deepcopy(dense), mesh)
    with ash.trace() as log:
        assert_trains_alike(dense, model, UNet.__call__, x, ash.distribute(x, mesh, [shard]))
    assert "all_gather" not in {
        each.kind for each in log.collectives if each.op not in ("strict", "full_tensor", "distribute")
    }


@on(2)
def test_replicate_takes_the_first_ranks_values_and_refuses_other_modules():
    mesh = ash.init()
    torch.manual_seed(0)
    first = nn.Linear(2, 3)
    torch.manual_seed(mesh.get_rank())
    layer = ash.replicate(nn.Linear(2, 3), mesh)
    assert layer.weight.to_local().equal(first.weight) and ash.replicate(layer, mesh).weight is layer.weight
    with pytest.raises(ValueError, match="disagree on weight"):
        ash.replicate(nn.Linear(2, 3 + mesh.get_rank()), mesh)
    with pytest.raises(TypeError, match="use distribute"):
        ash.replicate(torch.ones(2), mesh)
    with pytest.raises(ValueError, match="weight has no shape yet"):
        ash.replicate(nn.LazyLinear(2), mesh)
    with first.bias.register_hook(print), pytest.raises(ValueError, match="bias has hooks"):
        ash.replicate(first, mesh)
    too_early = torch.optim.SGD(first.parameters())
    ash.replicate(first, mesh).weight.sum().backward()
    with pytest.raises(RuntimeError, match="make the optimizer after"):
        too_early.step()


@on(2)
def test_plain_tensors_count_as_replicated_only_inside_the_block():
    mesh = ash.init()
    x, weight = ash.distribute(torch.arange(5.0), mesh, [Shard(0, (4, 1))]), torch.ones(5, requires_grad=True)
    with ash.implicit_replication():
        loss, written = (x * weight).sum() * weight[0], torch.zeros(5)
        written[1:] += x[1:]
    loss.backward()
    assert (
        type(weight.grad) is torch.Tensor
        and weight.grad.tolist() == [10, 1, 2, 3, 4]
        and written.tolist() == x.tolist()
    )
    with ash.implicit_replication():
        assert (torch.ones(5, 2).T + x).stride() == (1, 2)  # which decides the order of a later random op's draws
    with pytest.raises(RuntimeError, match="implicit_replication"):
        x * weight
    for differing in (torch.full((5,), mesh.get_rank()), torch.tensor(mesh.get_rank() + 1.0)):
        with ash.implicit_replication(), ash.strict(), pytest.raises(ValueError, match="same on all ranks"):
            x * differing


@pytest.mark.filterwarnings("ignore")
@on(3)
def test_torchs_distributed_checkpoint(tmp_path):
    mesh, plain = ash.init(), torch.arange(35.0).view(7, 5)
    rows, columns = ash.distribute(plain, mesh, [Shard(0, (4, 0, 3))]), ash.distribute(plain, mesh, [Shard(1)])
    saved = {"rows": rows, "mixed": columns.roll(1, 1), "whole": rows.redistribute([Replicate()]), "empty": rows[:0]}
    saved["scalar"] = rows.sum().redistribute([Replicate()])
    dcp.save(saved, checkpoint_id=tmp_path)
    loaded = {name: torch.zeros_like(x) for name, x in saved.items()} | {
        "rows": columns.roll(1, 1) * 0,
        "whole": plain * 0,
    }
    dcp.load(loaded, checkpoint_id=tmp_path)
    assert_close(*({name: whole(x) for name, x in state.items()} for state in (loaded, saved)))
    with pytest.raises(BaseException, match="pending reduction"):
        dcp.save({"sum": rows.sum(0)}, checkpoint_id=tmp_path / "other")
