"""What transformers and the hub put in a model's folder, beyond the usual files."""

import json
from unittest import mock

import pytest
import torch
from huggingface_hub.errors import RemoteEntryNotFoundError
from safetensors.torch import save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, LlamaPreTrainedModel

import anyshard as ash
from tests.tiny import tiny_model


def add_to_config(folder, **entries):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def test_a_config_may_name_the_weights_and_hold_the_generation_settings(tmp_path):
    tiny_model(seed=1).save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "tuned.safetensors")
    tiny_model(seed=0).save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    add_to_config(tmp_path, transformers_weights="tuned.safetensors", repetition_penalty=1.5)
    ours, theirs = ash.from_pretrained(tmp_path), AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert ours.generation_config.repetition_penalty == theirs.generation_config.repetition_penalty == 1.5


def test_an_output_layer_beside_weights_that_lack_the_base_models_prefix(tmp_path):
    dense = tiny_model("qwen2")
    dense.config.save_pretrained(tmp_path)
    weights = {name.removeprefix("model."): x for name, x in dense.state_dict().items()}
    save_file(weights, tmp_path / "model.safetensors")
    assert_close(ash.from_pretrained(tmp_path).state_dict(), dense.state_dict(), rtol=0, atol=0)


def test_parts_that_a_family_keeps_in_float32(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    with mock.patch.object(LlamaPreTrainedModel, "_keep_in_fp32_modules_strict", ["input_layernorm"]):
        ours = ash.from_pretrained(tmp_path, dtype="bfloat16").state_dict()
        theirs = AutoModelForCausalLM.from_pretrained(tmp_path, dtype="bfloat16").state_dict()
    assert {x.dtype for x in ours.values()} == {torch.float32, torch.bfloat16}
    assert_close(ours, theirs, rtol=0, atol=0)


def test_an_adapter_is_not_left_out_silently(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="has an adapter"):
        ash.from_pretrained(tmp_path)


def test_all_files_come_from_one_commit_while_the_branch_moves(tmp_path):
    for seed, commit in enumerate(("first", "second")):
        tiny_model(seed=seed).save_pretrained(tmp_path / commit)
    heads = iter(["first"])

    def download(name, filename, revision, **options):
        if not (path := tmp_path / (revision or next(heads, "second")) / filename).exists():
            raise RemoteEntryNotFoundError(filename, response=mock.MagicMock(status_code=404))
        return path

    with mock.patch("anyshard.store.hub.hf_hub_download", download):
        assert_close(ash.from_pretrained("some/model").state_dict(), tiny_model(seed=0).state_dict())


def test_a_stored_rotary_table_does_not_override_the_config(tmp_path):
    dense, ids = tiny_model(), torch.arange(3, 40)[None]
    dense.save_pretrained(tmp_path)
    stored = {"model.rotary_emb.inv_freq": dense.model.rotary_emb.inv_freq}
    save_file({name: x.clone() for name, x in (dense.state_dict() | stored).items()}, tmp_path / "model.safetensors")
    add_to_config(tmp_path, rope_parameters={"rope_type": "linear", "factor": 4.0, "rope_theta": 10000.0})
    assert_close(ash.from_pretrained(tmp_path)(ids).logits, AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits)


def test_auto_takes_the_weights_dtype_if_the_config_has_none(tmp_path):
    tiny_model().bfloat16().save_pretrained(tmp_path)
    add_to_config(tmp_path, dtype=None)
    ours, theirs = (
        load(tmp_path, dtype="auto") for load in (ash.from_pretrained, AutoModelForCausalLM.from_pretrained)
    )
    assert ours.dtype is theirs.dtype is torch.bfloat16
    assert_close(dict(ours.named_buffers()), dict(theirs.named_buffers()))


def test_a_folder_has_no_revision(tmp_path):
    with pytest.raises(ValueError, match="only a model on the hub has a revision"):
        ash.from_pretrained(tmp_path, revision="main")
