"""Folders from GPTQModel, AutoAWQ and llm-compressor, against the weights that those tools read back."""

import json
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import anyshard as ash
from tests.foreign.files import logits_of, packed_weights, rewrite_folder, usual_error
from tests.foreign.samples import FOLDERS, IDS
from tests.paths import DATA
from tests.quant.layers import relative_error
from tests.ranks import on
from tests.tiny import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:left in floats", "ignore:.*in floats, such as", "ignore:.*are widened")
CASES = sorted(path.name for path in FOLDERS.iterdir() if path.name != "float")
K_PROJ = "model.layers.0.self_attn.k_proj"


def reference_of(name):
    return load_file(FOLDERS / name / "reference.safetensors")[K_PROJ]


def k_proj_of(folder):
    return ash.from_pretrained(folder).get_submodule(K_PROJ).dequantize()


@pytest.mark.parametrize("name", CASES)
def test_the_weights_are_the_tools(name, small_slabs):
    model, original = ash.from_pretrained(FOLDERS / name), ash.from_pretrained(FOLDERS / "float")
    found, reference = model.get_submodule(K_PROJ).dequantize(), reference_of(name)
    own_error = relative_error(reference, original.get_submodule(K_PROJ).weight)
    assert relative_error(found, reference) < 0.1 * own_error if "fp8" in name else found.equal(reference)
    weights = packed_weights(model)
    assert all(relative_error(each, original.get_parameter(key)) < 0.6 for key, each in weights.items())
    assert not hasattr(model.config, "quantization_config")
    original.load_state_dict(weights, strict=False)
    assert usual_error(logits_of(model, IDS), logits_of(original, IDS)) < 0.03


def require_the_same_on_any_split(folder):
    with warnings.catch_warnings(action="ignore"):
        expected = logits_of(ash.from_pretrained(folder), IDS)
        native = logits_of(ash.from_pretrained(folder, ash.init(), shares=(5, 0, 2)), IDS)
        assert native.equal(expected)
        other = ash.from_pretrained(folder, ash.init(), shares=(1, 2, 4), dtype="float64")
        assert usual_error(logits_of(other, IDS), expected) < 0.03


@on(3)
@pytest.mark.parametrize("name", ["gptq-4-act-order", "gptq-4-v2", "gptq-8", "awq", "int4-asymmetric", "fp8-block"])
def test_any_split_has_the_same_logits(name):
    require_the_same_on_any_split(FOLDERS / name)


@pytest.mark.parametrize("name", ["gptq-4-act-order", "gptq-4-v2", "fp8"])
def test_every_command_takes_a_folder(name, run, tmp_path):
    theirs, ours = rewrite_folder(name, tmp_path / "theirs"), tmp_path / "ours"
    status, out, _ = run("inspect", theirs)
    assert status == 0 and f"{K_PROJ}.weight" in out and ("FP8" if name == "fp8" else "GPTQ 4-bit") in out
    assert run("quantize", theirs, "-o", ours)[0] == run("inspect", ours, "--verify")[0] == 0
    assert logits_of(ash.from_pretrained(ours), IDS).equal(logits_of(ash.from_pretrained(theirs), IDS))
    assert (
        run("plan", theirs, "--ranks", 2)[0] == run("generate", theirs, "--prompt", "a", "--max-new-tokens", 2)[0] == 0
    )
    assert 0 < json.loads(run("eval", theirs, "--against", FOLDERS / "float", "--tokens", 64, "--json")[1])["kl"] < 0.2


def test_a_layer_left_in_floats_gets_8_bits_and_a_warning():
    with pytest.warns(UserWarning, match="1 linear layer.* such as lm_head, and they are quantized to 8 bits"):
        assert ash.from_pretrained(FOLDERS / "awq").lm_head.bits == 8


def test_act_order_in_compressed_tensors(tmp_path):
    order = torch.randperm(64, generator=torch.Generator().manual_seed(0))

    def shuffle(tensors):
        nibbles = tensors[f"{K_PROJ}.weight_packed"][..., None] >> torch.arange(0, 32, 4) & 15
        shuffled = nibbles.flatten(1)[:, order].view(nibbles.shape)
        tensors[f"{K_PROJ}.weight_packed"] = (shuffled << torch.arange(0, 32, 4)).sum(-1).int()
        tensors[f"{K_PROJ}.weight_g_idx"] = (order // 32).int()

    assert k_proj_of(rewrite_folder("int4", tmp_path / "copy", {}, shuffle)).equal(reference_of("int4")[:, order])


def test_older_folders(run, tmp_path):
    folder = rewrite_folder("gptq-4-act-order", tmp_path / "gptq", {"sym": True, "quant_method": "GPTQ"})
    assert k_proj_of(folder).equal(reference_of("gptq-4-act-order"))
    set_quantization(folder, None)
    with pytest.raises(ValueError, match="has no quantization_config"):
        ash.from_pretrained(folder)

    def unpack_zero_points(tensors):
        nibbles = tensors[f"{K_PROJ}.weight_zero_point"] >> torch.arange(0, 32, 4) & 15
        tensors[f"{K_PROJ}.weight_zero_point"] = (nibbles - 8).view(-1, 1).to(torch.int8)

    config = rewrite_folder("int4-asymmetric", tmp_path / "int4", {}, unpack_zero_points) / "config.json"
    config.write_text(config.read_text().replace("quantization_config", "compression_config"))
    assert k_proj_of(config.parent).equal(reference_of("int4-asymmetric"))
    assert run("quantize", config.parent, "-o", tmp_path / "ours")[0] == 0
    assert k_proj_of(tmp_path / "ours").equal(reference_of("int4-asymmetric"))


def test_the_fp8_method_of_transformers(tmp_path):
    def rename(tensors):
        tensors |= {f"{key}_inv": tensors.pop(key) for key in list(tensors) if key.endswith("_scale")}

    settings = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    assert k_proj_of(rewrite_folder("fp8-block", tmp_path / "copy", settings, rename)).equal(
        k_proj_of(FOLDERS / "fp8-block")
    )


def test_the_fp8_scales_of_gptqmodel_are_divisors(tmp_path):
    def invert(tensors):
        tensors |= {f"{key}_inv": 1 / tensors.pop(key).float()[:, 0] for key in list(tensors) if key.endswith("_scale")}

    folder = rewrite_folder(
        "fp8", tmp_path / "copy", {"quant_method": "fp8", "weight_scale_semantics": "inverse"}, invert
    )
    assert relative_error(k_proj_of(folder), k_proj_of(FOLDERS / "fp8")) < 1e-3


def save_as_gptq(folder, is_quantized, is_transposed=False):
    """Gives a saved model random codes in act-order, in place of some weights. Returns the float model that results."""
    tensors, stored = load_file(folder / "model.safetensors"), {}
    for key, weight in tensors.items():
        if not is_quantized(key):
            stored[key] = weight
            continue
        layer, (inputs, outputs) = key.removesuffix(".weight"), (weight if is_transposed else weight.T).shape
        seed = sum(map(ord, filter(str.isdigit, layer.rpartition(".")[0])))  # layers with one input have one order
        groups = torch.randperm(inputs, generator=torch.Generator().manual_seed(seed)) // 32
        codes, zeros = torch.randint(16, (inputs, outputs)), torch.randint(6, 10, (-(-inputs // 32), outputs))
        scales = (0.01 + 0.02 * torch.rand(zeros.shape)).half()
        stored[f"{layer}.qweight"] = (codes.view(-1, 8, outputs) << torch.arange(0, 32, 4)[:, None]).sum(1).int()
        stored[f"{layer}.qzeros"] = ((zeros - 1).view(len(zeros), -1, 8) << torch.arange(0, 32, 4)).sum(-1).int()
        stored |= {f"{layer}.scales": scales, f"{layer}.g_idx": groups.int()}
        values = scales[groups].float() * (codes - zeros[groups])
        tensors[key] = values if is_transposed else values.T.contiguous()
    save_file(tensors, folder / "model.safetensors")
    floats = AutoModelForCausalLM.from_pretrained(folder)
    save_file(stored, folder / "model.safetensors")
    set_quantization(folder, {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": True})
    return floats


def set_quantization(folder, settings):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def test_experts_in_act_order(on_ranks, tmp_path):
    config = tiny_model("mistral", heads=4, kv_heads=2, width=16, intermediate_size=72).config.to_diff_dict()
    config = AutoConfig.for_model(**config | {"model_type": "mixtral", "num_local_experts": 3})
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    floats = save_as_gptq(tmp_path, lambda key: ".experts." in key or "_proj" in key)
    weights = packed_weights(ash.from_pretrained(tmp_path))
    del weights["lm_head.weight"]
    assert len(weights) == 12 and all(each.equal(floats.get_parameter(key)) for key, each in weights.items())
    on_ranks(3, require_the_same_on_any_split, tmp_path)


def test_transposed_layers(on_ranks, tmp_path):
    tiny_model("gpt2", heads=4, width=16, n_inner=96).save_pretrained(tmp_path)
    floats = save_as_gptq(tmp_path, lambda key: ".c_" in key and key.endswith("weight"), is_transposed=True)
    assert usual_error(logits_of(ash.from_pretrained(tmp_path), IDS), logits_of(floats, IDS)) < 0.03
    on_ranks(3, require_the_same_on_any_split, tmp_path)


def test_mxfp4_experts(on_ranks, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"head_dim": 16, "num_local_experts": 3, "num_experts_per_tok": 2, "num_hidden_layers": 2}
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model("gpt_oss", vocab_size=96, **sizes)).save_pretrained(tmp_path)
    tensors, expected = load_file(tmp_path / "model.safetensors"), {}
    for key in [key for key in tensors if key.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(key).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(118, 123, blocks.shape[:-1], dtype=torch.uint8)
        tensors |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        expected[key] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(tensors, tmp_path / "model.safetensors")
    set_quantization(tmp_path, {"quant_method": "mxfp4"})
    weights = packed_weights(ash.from_pretrained(tmp_path))
    assert len(expected) == 4 and all(weights[key].equal(each) for key, each in expected.items())
    on_ranks(3, require_the_same_on_any_split, tmp_path)


def changing(member, change):
    key = f"{K_PROJ}.{member}"
    return lambda tensors: tensors.pop(key) if change is None else tensors.update({key: change(tensors.get(key))})


_IN_ACT_ORDER = {"num_bits": 4, "group_size": 32, "actorder": "group"}
_TRANSFORM = {"config_groups": {"R4": {"apply": [{"location": "input"}]}}}


@pytest.mark.parametrize(
    ("name", "settings", "change", "message"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, None, "method 'bitsandbytes'"),
        ("awq", {"version": "gemv"}, None, "layout 'gemv'"),
        ("awq", {"adapter": {"name": "lora"}}, None, "need the adapter"),
        ("awq", {"group_size": 64}, None, r"scales has shape .* should have \(\d, "),
        ("awq", {"quant_method": "gptq"}, None, "scales has shape"),
        ("awq", {"quant_method": "mxfp4"}, None, "none of its weights"),
        ("awq", {}, changing("act.scales", lambda _: torch.ones(3)), "scaled the activation"),
        ("gptq-4", {"checkpoint_format": "marlin"}, None, "layout 'marlin'"),
        ("gptq-4", {"checkpoint_format": "gptq_v2"}, None, "checkpoint_format is wrong"),
        ("gptq-4-act-order", {}, changing("g_idx", None), "k_proj.g_idx is missing"),
        ("int4", {"config_groups": {"all": {"weights": _IN_ACT_ORDER}}}, None, "weight_g_idx is missing"),
        ("gptq-4", {"bits": 8}, None, "words for .* codes of 8 bits"),
        ("gptq-4", {"group_size": 0}, None, "group size is 0"),
        ("gptq-4", {"group_size": 10**30}, None, "copy cannot be loaded: its group size"),
        ("gptq-4", {}, changing("qzeros", None), "k_proj.qzeros is missing"),
        ("gptq-4", {}, changing("g_idx", lambda groups: groups + 9), "k_proj.g_idx does not divide"),
        ("gptq-4", {}, changing("scales", lambda scales: scales * torch.inf), "k_proj: the scales hold NaN"),
        ("int4", {"format": "nvfp4-pack-quantized"}, None, "format is 'nvfp4-pack-quantized'"),
        ("int4", {"transform_config": _TRANSFORM}, None, "transform 'R4' acts on activations"),
        ("int4", {"config_groups": 3}, None, "quantization_config .* is not valid"),
        ("int4", {}, changing("weight_shape", lambda shape: shape << 40), "k_proj's weight and scales fit none"),
        ("int4-asymmetric", {}, changing("weight_zero_point", None), "weight_zero_point is missing"),
        ("int8", {}, changing("weight_scale", None), "k_proj.weight is torch.int8"),
        ("fp8", {}, changing("weight", lambda weight: (weight.float() * torch.nan).to(weight.dtype)), "hold NaN"),
    ],
)
def test_what_cannot_be_read_is_named(name, settings, change, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        ash.from_pretrained(rewrite_folder(name, tmp_path / "copy", settings, *[change] * bool(change)))


def test_a_widened_type_warns_once_with_the_new_size(tmp_path):
    with pytest.warns(UserWarning) as caught:
        ash.from_pretrained(rewrite_folder("fp8", tmp_path / "copy"))
    (message,) = [str(each.message) for each in caught if "FP8 weights" in str(each.message)]
    assert "48.4 kB in memory, and 37.9 kB in its files" in message


@on(2)
def test_a_version_3_folder_loads():
    expected = ash.load(DATA / "quantized-folder-v3-weights.safetensors")
    one, split = (ash.from_pretrained(DATA / "quantized-folder-v3", mesh) for mesh in (None, ash.init()))
    found = packed_weights(one)
    assert all(found[name][:4].equal(rows) for name, rows in expected.items())
    assert logits_of(split, IDS).equal(logits_of(one, IDS))


def test_a_version_3_state_dict_loads():
    stored, layer = ash.load(DATA / "quantized-v3.safetensors"), ash.QuantizedLinear(64, 32, False, zero_point=True)
    layer.load_state_dict(stored["state"])
    assert layer.dequantize().equal(stored["weight"])
