import copy
import json
import time

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, StoppingCriteria

import anyshard as ash
from anyshard.hf.tp_plan import make_plan
from tests.ranks import on
from tests.tiny import FAMILIES, padded_batch, tiny_model, whole

CLOSE = {"rtol": 1e-4, "atol": 2e-5}


def check_logits_and_gradients(dense, shares=None):
    model, batch = ash.parallelize(copy.deepcopy(dense), ash.init(), shares), padded_batch()
    labels = batch["input_ids"].masked_fill(batch["attention_mask"].roll(1, 1) * batch["attention_mask"] == 0, -100)
    found, expected = model(**batch, labels=labels), dense(**batch, labels=labels)
    real = batch["attention_mask"].bool()
    assert type(found.logits) is torch.Tensor
    assert_close((found.logits[real], found.loss), (expected.logits[real], expected.loss), **CLOSE)
    (found.loss + expected.loss).backward()
    gradients = {name: whole(p.grad) for name, p in model.named_parameters()}
    assert_close(gradients, {name: p.grad for name, p in dense.named_parameters()}, **CLOSE)
    return model


@pytest.mark.parametrize("family", FAMILIES)
@on(2, 3, slow=(5,))
def test_every_family_matches_one_process(family):
    for attention in ("eager",) if family == "gemma2" else ("sdpa", "eager"):
        check_logits_and_gradients(tiny_model(family, attention=attention))


@pytest.mark.parametrize("family", ["llama", "qwen3", "phi3", "gpt2"])
@on(1, 4, slow=(3,))
def test_more_ranks_than_heads_and_shares_of_zero(family):
    size = ash.init().size()
    for heads, kv_heads, shares in [
        (2, 1, None),
        (12, 2, None),
        (8, 4, [0, 3, 1, 0.5][-size:]),
        (6, 6, [0, 0, 0, 1][-size:]),
    ]:
        dense = tiny_model(family, heads, kv_heads)
        model = check_logits_and_gradients(dense, shares)
        options = padded_batch() | {"max_new_tokens": 6, "do_sample": False}
        assert model.generate(**options).equal(dense.generate(**options))


def test_heads_and_groups_are_balanced():
    def parts(model, shares):
        attention, mlp = make_plan(model, shares).sublayers[:2]
        return [len(heads.query) for heads in attention.heads], mlp.row_split.runs.sizes(len(shares))

    assert parts(tiny_model(intermediate_size=231 * 32), [1, 1]) == ([5, 4], (116 * 32, 115 * 32))
    assert parts(tiny_model(heads=8, kv_heads=2), [3, 1])[0] == [6, 2]


@on(4)
def test_ranks_agree_when_sampling_and_with_beams():
    mesh, dense = ash.init(), tiny_model(heads=3, kv_heads=1)
    model = ash.parallelize(tiny_model(heads=3, kv_heads=1, seed=mesh.get_rank()), mesh)
    for options in (
        {"do_sample": True},
        {"num_beams": 3},
        {"num_beams": 2, "do_sample": True},
        {"cache_implementation": "static"},
    ):
        torch.manual_seed(7)
        expected = dense.generate(**padded_batch(), max_new_tokens=8, **options)
        torch.manual_seed(7 + mesh.get_rank())
        assert model.generate(**padded_batch(), max_new_tokens=8, **options).equal(expected), options


@on(2)
def test_one_rank_can_stop_all():
    class Soon(StoppingCriteria):
        def __call__(self, ids, scores, **kwargs):
            time.sleep(0.01)
            return torch.full((len(ids),), ids.shape[1] >= 10)

    mesh = ash.init()
    model = ash.parallelize(tiny_model(), mesh)
    assert (
        model.generate(**padded_batch(), max_new_tokens=20, stopping_criteria=[Soon()] * mesh.get_rank()).shape[1] == 10
    )


@on(4)
def test_attention_weights_are_whole():
    dense = tiny_model(attention="eager")
    model, ids = ash.parallelize(copy.deepcopy(dense), ash.init()), padded_batch()["input_ids"]
    assert_close(model(ids, output_attentions=True).attentions, dense(ids, output_attentions=True).attentions, **CLOSE)


@on(2)
def test_a_forward_pass_has_two_all_reduces_a_layer_and_ties_stay():
    model = ash.parallelize(tiny_model(), ash.init())
    assert model.lm_head.weight is model.model.embed_tokens.weight
    with ash.trace() as log:
        model(**padded_batch())
    assert [c.kind for c in log.collectives] == ["all_gather", *["all_reduce"] * 5, "all_gather", "all_gather"]


@on(2)
def test_different_inputs_and_bad_ids_raise_on_every_rank():
    mesh = ash.init()
    model, rank = ash.parallelize(tiny_model(), mesh), mesh.get_rank()
    for ids in (torch.tensor([[5, 6 + rank]]), torch.ones(1, 2 + rank, dtype=torch.int64)):
        with pytest.raises(ValueError, match="same inputs"):
            model(ids)
    with pytest.raises(ValueError, match="arguments of generate"):
        model.generate(torch.tensor([[5]]), max_new_tokens=2 + rank)
    with pytest.raises(IndexError, match="101 is outside"):
        model(torch.tensor([[5, 101]]))
    with pytest.raises(ValueError, match="disagree on .*mlp"):
        ash.parallelize(tiny_model(intermediate_size=64 + rank), mesh)
    with pytest.raises(ValueError, match="split or quantized already"):
        ash.parallelize(model, mesh)


@pytest.mark.parametrize("checkpointing", [False, True])
@on(2)
def test_dropout_keeps_the_ranks_equal(checkpointing):
    mesh = ash.init()
    model = ash.parallelize(tiny_model("gpt2", resid_pdrop=0.2, attn_pdrop=0.2, embd_pdrop=0.2), mesh).train()
    if checkpointing:
        model.gradient_checkpointing_enable()
    torch.manual_seed(mesh.get_rank())
    ids = padded_batch()["input_ids"]
    first, second = (model(ids, labels=ids).loss for _ in range(2))
    second.backward()
    assert first != second
    for value in (second.detach(), model.transformer.wpe.weight.grad):
        assert ash.all_reduce(value.clone(), mesh, "max").equal(value)


@on(3)
def test_a_plan_for_a_users_own_module():
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.up, self.down = nn.LayerNorm(6), nn.Linear(6, 100), nn.Linear(100, 6)

        def forward(self, x):
            return x + self.down(self.up(x).relu()) * self.norm(x)

    torch.manual_seed(0)
    dense, x = nn.Sequential(Residual(), Residual()), torch.randn(4, 6)
    model = ash.parallelize(copy.deepcopy(dense), ash.init(), plan={"*.up": "colwise", "*.down": "rowwise"})
    (model(x).square().sum() + dense(x).square().sum()).backward()
    assert_close([whole(p.grad) for p in model.parameters()], [p.grad for p in dense.parameters()], **CLOSE)
    with pytest.raises(ValueError, match=r"no module named \*\.upp"):
        ash.parallelize(dense, ash.init(), plan={"*.upp": "colwise", "*.down": "rowwise"})


@on(3)
def test_a_split_model_saves_as_an_ordinary_folder(tmp_path):
    dense = tiny_model("phi3", tie_word_embeddings=True)
    ash.parallelize(copy.deepcopy(dense), ash.init()).save_pretrained(tmp_path)
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), dense.state_dict(), rtol=0, atol=0)


def test_damaged_folders_are_named(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    path = tmp_path / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors | {"model.norm.weight": torch.ones(3)}, path)
    with pytest.raises(ValueError, match=r"model.norm.weight has shape \(3,\)"):
        ash.from_pretrained(tmp_path)
    save_file({name: tensor for name, tensor in tensors.items() if name != "model.norm.weight"}, path)
    with pytest.raises(ValueError, match="lacks 1 weight.*model.norm.weight"):
        ash.from_pretrained(tmp_path)
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(ValueError, match="model.safetensors"):
        ash.from_pretrained(tmp_path)
    path.unlink()
    with pytest.raises(FileNotFoundError, match="no model.safetensors"):
        ash.from_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "nonesuch"}))
    with pytest.raises(ValueError, match="nonesuch"):
        ash.from_pretrained(tmp_path)
