import copy
import io
import warnings
from unittest import mock

import pytest
import torch
from peft import (
    IA3Config,
    LoraConfig,
    PeftModel,
    PrefixTuningConfig,
    PromptTuningConfig,
    get_peft_model,
    get_peft_model_state_dict,
    prepare_model_for_kbit_training,
)
from torch import nn
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM

import anyshard as ash
from anyshard.cli import app
from tests.paths import DATA
from tests.ranks import on, saved_for_all
from tests.tiny import padded_batch, save_with_tokenizer, tiny_model, whole

IDS = padded_batch()["input_ids"]
pytestmark = pytest.mark.filterwarnings("ignore:.*(fan_in_fan_out|native decoder|fast path|tie_word|save_embedding)")


def adapted(model, **options):
    torch.manual_seed(1)
    settings = {"target_modules": "all-linear", "r": 3, "task_type": "CAUSAL_LM", "init_lora_weights": False}
    return get_peft_model(model, LoraConfig(**settings | options))


def trained(model):
    return {name: whole(each.detach()) for name, each in model.named_parameters() if each.requires_grad}


def train(model, steps):
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=0.01, eps=1e-4)
    losses = []
    for _ in range(steps):
        losses.append(model(IDS, labels=IDS, use_cache=False).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses).detach()


def gradient(model):
    parameters = [each for each in model.parameters() if each.requires_grad]
    return nn.utils.parameters_to_vector(torch.autograd.grad(model(IDS, labels=IDS).loss, parameters))


@torch.no_grad()
def logits(model):
    return model.eval()(IDS, use_cache=False).logits


def assert_near(found, expected, within):
    assert (found - expected).norm() < within * expected.norm()


@pytest.mark.parametrize(
    ("family", "shares", "options"),
    [
        ("llama", (4, 3, 2), {"lora_bias": True}),
        ("phi3", (1, 0, 1), {"modules_to_save": ["lm_head"]}),
        ("gpt2", (1, 1, 1), {"use_rslora": True}),
        ("qwen3", (1, 1, 1), {"target_modules": ["k_proj", "o_proj", "embed_tokens", "lm_head"]}),
    ],
)
@on(3)
def test_lora_on_a_split_model_trains_saves_loads_and_merges(family, shares, options, tmp_path):
    mesh, base = ash.init(), tiny_model(family)
    dense, model = adapted(copy.deepcopy(base), **options), ash.parallelize(copy.deepcopy(base), mesh, shares)
    model = adapted(model, **options)
    with warnings.catch_warnings(action="error"):
        assert_close(train(model, 10), train(dense, 10), atol=1e-4, rtol=1e-4)
    assert_close(trained(model), trained(dense), atol=1e-4, rtol=1e-4)
    expected = logits(model)
    model.save_pretrained(tmp_path)
    assert_near(logits(plain := PeftModel.from_pretrained(copy.deepcopy(base), tmp_path)), expected, 1e-5)
    assert_near(logits(PeftModel.from_pretrained(ash.parallelize(copy.deepcopy(base), mesh), tmp_path)), expected, 1e-5)
    with model.disable_adapter():
        assert_near(logits(model), logits(base), 1e-5)
    assert_near(logits(model.merge_and_unload()), logits(plain.merge_and_unload()), 1e-5)


@on(2)
def test_dropout_checkpointing_and_a_second_adapter():
    torch.manual_seed(ash.init().get_rank())
    model = adapted(ash.parallelize(tiny_model(), ash.init()), lora_dropout=0.3).double()
    model.add_adapter("other", LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False))
    dense = adapted(tiny_model()).double()
    dense.add_adapter("other", model.peft_config["other"])
    model(IDS)  # which gives all ranks the first one's adapters
    dense.load_state_dict({name: whole(each) for name, each in model.state_dict().items()})
    with torch.no_grad():
        names = {"adapter_names": ["other", "__base__", "default"]}
        assert_close(*(each.eval()(IDS, **names).logits for each in (model, dense)))
    results = []
    for checkpoints in (False, True):
        if checkpoints:
            model.gradient_checkpointing_enable()
        torch.manual_seed(5)
        model.train().zero_grad()
        (loss := model(IDS, labels=IDS, use_cache=False).loss).backward()
        results.append([loss, *(each.grad for each in model.parameters() if each.requires_grad)])
    assert_close(*results)
    assert results[0][0] != dense(IDS, labels=IDS).loss


def dequantized(folder, quantized):
    """The float model that a quantized one stands for."""
    dense = AutoModelForCausalLM.from_pretrained(folder)
    for name, layer in quantized.named_modules():
        if isinstance(layer, ash.QuantizedLinear):
            twin = dense.get_submodule(name)
            twin.weight.data = layer.dequantize() if isinstance(twin, nn.Linear) else layer.dequantize().T.contiguous()
    return dense


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@on(2)
def test_lora_on_a_quantized_model_whole_and_split(family, tmp_path):
    folder = saved_for_all(tiny_model(family), tmp_path / "base")
    one, split = (ash.from_pretrained(folder, mesh, bits=4) for mesh in (None, ash.init()))
    base = dequantized(folder, one)
    assert prepare_model_for_kbit_training(split).is_gradient_checkpointing
    dense, one, split = map(adapted, (copy.deepcopy(base), one, split))
    assert split.get_nb_trainable_parameters() == dense.get_nb_trainable_parameters()
    assert trained(one).keys() == trained(split).keys() == trained(dense).keys()
    for index, model in enumerate((one, split)):
        assert_near(gradient(model), gradient(dense), 0.05)  # activations are rounded to 8 bits
        losses = train(model, 5)
        assert losses[-1] < 0.9 * losses[0]
        before = logits(model)
        model.save_pretrained(saved := tmp_path / f"adapter{index or ash.init().get_rank() + 2}")
        assert_near(logits(PeftModel.from_pretrained(copy.deepcopy(base), saved)), before, 0.05)
        with pytest.warns(UserWarning, match="merged layers take 8 bits"):
            model.merge_adapter()
        assert_near(logits(model), before, 0.05)
        model.unmerge_adapter()
        assert logits(model).equal(before)
        with pytest.warns(UserWarning):
            merged = model.merge_and_unload()
        with torch.no_grad():
            assert_near(merged(IDS).logits, before, 0.05)


@pytest.mark.parametrize(
    "config",
    [LoraConfig(target_modules=["q_proj", "lm_head"]), PrefixTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")],
    ids=["lora", "prefix"],
)
@on(2)
def test_a_split_quantized_model_saves_its_adapter_and_never_one_ranks_weights(config, tmp_path):
    model = ash.from_pretrained(saved_for_all(tiny_model(), tmp_path / "base"), ash.init(), bits=4)
    with pytest.raises(NotImplementedError, match="has no state dict"):
        model.state_dict()
    model = copy.deepcopy(get_peft_model(model, config))
    assert all(type(each) is torch.Tensor for each in get_peft_model_state_dict(model).values())
    assert not any("kernel" in key for key in get_peft_model_state_dict(model))
    for save in (
        lambda: torch.save(model.state_dict(), io.BytesIO()),
        lambda: ash.save(model, tmp_path / "file"),
        lambda: ash.save_sharded(model, tmp_path / "sharded"),
        lambda: model.get_base_model().save_pretrained(tmp_path / "whole"),
    ):
        with pytest.raises(NotImplementedError, match="has no state dict"):
            save()


def test_adapters_are_combined_on_a_quantized_layer_that_was_transposed(tmp_path):
    tiny_model("gpt2").save_pretrained(tmp_path)
    model = adapted(ash.from_pretrained(tmp_path, bits=8), fan_in_fan_out=True)
    expected = logits(model)
    model.add_weighted_adapter(["default"], [1.0], "same", combination_type="svd")
    model.set_adapter("same")
    assert_near(logits(model), expected, 0.05)


def mixture(family):
    sizes = {"vocab_size": 101, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 16}
    experts = {"num_key_value_heads": 2, "intermediate_size": 96, "num_experts_per_tok": 2, "num_local_experts": 2}
    more = {"mlp_only_layers": [0], "moe_intermediate_size": 96} if family == "qwen3_moe" else {}
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes, **experts, **more))


@pytest.mark.filterwarnings("ignore:left in floats", "ignore:merged layers")
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@on(2)
def test_lora_on_experts(family, tmp_path):
    mesh, folder = ash.init(), saved_for_all(mixture(family), tmp_path / "base")
    targets = {"target_parameters": ["gate_up_proj", "experts.down_proj"]} if family == "gpt_oss" else {}
    dense = adapted(AutoModelForCausalLM.from_pretrained(folder), **targets)
    assert any("experts" in name for name in trained(dense))
    adapter = saved_for_all(dense, tmp_path / "adapter")
    for options in ({"mesh": mesh}, {"bits": 8}, {"mesh": mesh, "bits": 8}):
        within = 0.1 if "bits" in options else 1e-4
        model = PeftModel.from_pretrained(ash.from_pretrained(folder, **options), adapter, is_trainable=True)
        assert_near(gradient(model), gradient(dense), within)
        assert_near(logits(model.merge_and_unload()), logits(dense), within)
    assert_near(logits(ash.from_pretrained(folder, mesh, adapter=adapter)), logits(dense), 1e-4)
    sharded = ash.DataParallel(copy.deepcopy(dense), mesh, shard=True)
    assert_close(train(sharded, 2), train(dense, 2), atol=1e-4, rtol=1e-4)


@on(2)
def test_lora_on_a_sharded_model(tmp_path):
    mesh, folder = ash.init(), saved_for_all(tiny_model(), tmp_path / "base")
    dense = adapted(AutoModelForCausalLM.from_pretrained(folder))
    model = ash.DataParallel(adapted(ash.from_pretrained(folder, data_mesh=mesh)), mesh, shard=True, shares=(1, 2))
    assert_close(train(model, 3), train(dense, 3))
    model.module.save_pretrained(tmp_path / "adapter")
    loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder), tmp_path / "adapter")
    assert_near(logits(loaded), logits(dense), 1e-5)
    assert_near(logits(model.module.merge_and_unload()), logits(dense), 1e-5)


@on(2)
def test_what_cannot_be_right_is_refused(tmp_path):
    mesh, folder = ash.init(), saved_for_all(tiny_model(), tmp_path / "base")
    for options in ({"mesh": mesh}, {"bits": 8}):
        with pytest.raises(NotImplementedError, match="plain LoRA, and not Dora"):
            adapted(ash.from_pretrained(folder, **options), use_dora=True)
    for options in ({"mesh": mesh}, {"bits": 8}, {"data_mesh": mesh}):
        with pytest.raises(NotImplementedError, match="'olora' needs whole float weights"):
            adapted(ash.from_pretrained(folder, **options), init_lora_weights="olora")
    with pytest.raises(NotImplementedError, match="ensure_weight_tying"):
        adapted(ash.from_pretrained(folder, mesh, bits=8), ensure_weight_tying=True)
    with pytest.raises(ValueError, match="lm_head is quantized"):
        adapted(ash.from_pretrained(folder, bits=8), modules_to_save=["lm_head"])
    with pytest.raises(RuntimeError, match="Use peft's LoRA"):
        get_peft_model(ash.from_pretrained(folder, mesh), IA3Config())(IDS)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"use_dora": True, "bias": "all"}),
        ("llama", {"target_modules": ["lm_head", "v_proj"], "modules_to_save": ["norm"]}),
        ("gpt2", {"rank_pattern": {"c_fc": 5}, "alpha_pattern": {"c_attn": 2}}),
    ],
)
@on(2)
def test_an_adapter_is_merged_as_a_model_loads(family, options, tmp_path):
    mesh, folder = ash.init(), saved_for_all(tiny_model(family), tmp_path / "base")
    train(dense := adapted(AutoModelForCausalLM.from_pretrained(folder), **options), 2)
    adapter = saved_for_all(dense, tmp_path / "adapter")
    assert_near(logits(ash.from_pretrained(folder, mesh, adapter=adapter)), logits(dense), 1e-5)
    assert_near(logits(ash.from_pretrained(folder, mesh, bits=8, adapter=adapter)), logits(dense), 0.05)
    with pytest.raises(ValueError, match="disagree on (the checksum of the adapter|tie_word_embeddings)"):
        ash.from_pretrained(folder, mesh, adapter=adapter if mesh.get_rank() else None)


def test_the_commands_and_llm_take_an_adapter(tmp_path):
    folder, adapter = save_with_tokenizer(tmp_path / "base"), tmp_path / "adapter"
    (dense := adapted(tiny_model())).save_pretrained(adapter)
    with ash.LLM(folder, adapter=adapter) as llm:
        (answer,) = llm.generate([IDS[0].tolist()], max_new_tokens=6, ignore_eos=True)
    assert answer.tokens == dense.generate(IDS[:1], max_new_tokens=6, min_new_tokens=6)[0, 7:].tolist()
    for name, more in (("merged", ["--adapter", str(adapter), "--bits", "8"]), ("narrow", [])):
        app(["quantize", str(folder), "-o", str(tmp_path / name), *more], standalone_mode=False)
    assert_near(logits(ash.from_pretrained(tmp_path / "merged")), logits(dense), 0.05)
    unmerged = PeftModel.from_pretrained(ash.from_pretrained(tmp_path / "narrow"), adapter)
    with pytest.warns(UserWarning, match="widens .* to 8 bits") as caught:
        widened = ash.from_pretrained(tmp_path / "narrow", adapter=adapter)
    assert len(caught) == 1
    assert_near(logits(widened), logits(unmerged), 0.05)
    with warnings.catch_warnings(action="error"):  # these have 8 bits already
        ash.from_pretrained(tmp_path / "merged", adapter=adapter)


def test_an_adapter_that_does_not_fit_is_refused(tmp_path):
    tiny_model().save_pretrained(folder := tmp_path / "base")
    prompts = get_peft_model(tiny_model(), PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"))
    for message, model in (
        ("for another model", adapted(tiny_model(num_hidden_layers=3))),
        ("it lacks 14 weight", adapted(tiny_model(num_hidden_layers=1), target_modules=".*_proj")),
        ("size mismatch", adapted(tiny_model(width=4))),
        ("cannot be merged", prompts),
    ):
        model.save_pretrained(tmp_path / "adapter")
        with pytest.raises(ValueError, match=f"the adapter .* cannot be used.*{message}"):
            ash.from_pretrained(folder, adapter=tmp_path / "adapter")
    with pytest.raises(FileNotFoundError, match="is no adapter"):
        ash.from_pretrained(folder, adapter=folder)
    with pytest.raises(FileNotFoundError, match="holds only an adapter"):
        ash.from_pretrained(tmp_path / "adapter")


def test_saving_an_adapter_for_a_gguf_file_asks_the_hub_nothing(tmp_path):
    model = adapted(ash.from_pretrained(DATA / "gguf" / "llama.gguf"))
    with mock.patch("peft.utils.other.file_exists") as request, warnings.catch_warnings(action="error"):
        model.save_pretrained(tmp_path)
    request.assert_not_called()
