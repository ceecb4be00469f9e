"""One new file adds a family, with a style of its own, or a source of weights."""

import copy
import importlib
import sys
import warnings
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM

import anyshard as ash
from anyshard.convert.formats import sources
from anyshard.models import families
from anyshard.quant import linear_from_packed, pack
from tests.ranks import on
from tests.tiny import padded_batch, tiny_model

PERSIMMON = '''
from anyshard.models.families.family import Family
from anyshard.models.styles import COLUMN, REPLICATED, ROW, ColumnStyle

class HeadByHead(ColumnStyle):
    """Gives each head's query, key and value in turn."""

    def kv_features(self, outputs, inner):
        return outputs // 3

    def candidates(self, inner, kv):
        return [inner.scaled(3)]

FAMILY = Family(
    model_type="persimmon",
    styles={
        "layers.*.self_attn.query_key_value": HeadByHead("head_by_head"),
        "layers.*.self_attn.q_layernorm": REPLICATED,
        "layers.*.self_attn.k_layernorm": REPLICATED,
        "layers.*.self_attn.dense": ROW,
        "layers.*.mlp.dense_h_to_4h": COLUMN,
        "layers.*.mlp.dense_4h_to_h": ROW,
    },
)
'''

STABLELM = """
from anyshard.models.families.block_readers import Architecture
from anyshard.models.families.family import Family

FAMILY = Family(
    model_type="stablelm",
    decoder=Architecture(
        base_class="StableLmModel", causal_class="StableLmForCausalLM", applies_to=lambda each: not each.use_qkv_bias
    ),
)
"""

NPZ = """
import numpy as np, torch
from anyshard.convert.formats.sources.weight_source import FolderSource, WeightInfo
from anyshard.quant import QuantFormat, pack
from anyshard.tensor import take, take_box

class NpzSource(FolderSource):
    @classmethod
    def recognizes(cls, folder):
        return folder.find("weights.npz") is not None

    def quant_format(self):
        return QuantFormat.unsized(3, 64)

    def open(self, model, open_files):
        file = open_files.enter_context(np.load(self.folder.find("weights.npz")))
        self.arrays = {name: torch.from_numpy(file[name]) for name in file}
        self.weights = {
            name: WeightInfo(tuple(x.shape), torch.float32, is_quantized=x.dtype is torch.uint8)
            for name, x in self.arrays.items() if not name.endswith(":scales")
        }

    def read_floats(self, name, box, out):
        out.copy_(take_box(self.arrays[name], box))

    def read_codes(self, name, rows, columns, out):
        codes, scales = (take(self.arrays[key], 0, rows) for key in (name, name + ":scales"))
        groups = slice(columns.start // 64, (columns.stop + 63) // 64)
        out.copy_(pack(codes[:, columns.start : columns.stop], scales[:, groups], bits=3, group_size=64))

SOURCE = NpzSource
"""


@contextmanager
def added_file(package, folder, text):
    (folder := folder / f"package-{ash.init().get_rank()}").mkdir()
    (folder / "added.py").write_text(text)
    importlib.invalidate_caches()
    families.all_families.cache_clear()
    try:
        with mock.patch.object(package, "__path__", [*package.__path__, str(folder)]):
            yield
    finally:
        sys.modules.pop(f"{package.__name__}.added", None)
        families.all_families.cache_clear()


@on(3)
def test_a_family(tmp_path):
    torch.manual_seed(0)
    sizes = {"vocab_size": 101, "hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 100}
    dense = AutoModelForCausalLM.from_config(AutoConfig.for_model("persimmon", num_hidden_layers=2, **sizes)).eval()
    with added_file(families, tmp_path, PERSIMMON):
        model = ash.parallelize(copy.deepcopy(dense), ash.init())
    ids = padded_batch()["input_ids"]
    assert_close(model(ids).logits, dense(ids).logits)
    assert model(ids).cache.layers[0].keys.shape[1] == 1


@pytest.mark.parametrize(
    ("option", "reason"),
    [(None, None), ("qk_layernorm", "no place for"), ("use_parallel_residual", "lacks"), ("use_qkv_bias", "config")],
)
@on(1)
def test_a_layer_that_its_spec_does_not_describe_keeps_its_own_forward(option, reason, tmp_path):
    torch.manual_seed(0)
    sizes = {"vocab_size": 101, "hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    options = {"intermediate_size": 100, "num_hidden_layers": 2} | ({option: True} if option else {})
    AutoModelForCausalLM.from_config(AutoConfig.for_model("stablelm", **sizes, **options)).save_pretrained(tmp_path)
    with added_file(families, tmp_path, STABLELM):
        model, ids = ash.from_pretrained(tmp_path, bits=8), torch.tensor([[5, 6, 7]])
        with torch.no_grad(), pytest.warns(match=reason) if reason else warnings.catch_warnings(action="error"):
            decoded = model(ids[:, 2:], cache=model(ids[:, :2]).cache).logits
    assert_close(decoded, model(ids).logits[:, 2:], rtol=1e-4, atol=1e-4)


@on(3)
def test_a_source_of_codes(tmp_path):
    dense, arrays, expected = tiny_model(width=32, intermediate_size=300), {}, {}
    for name, module in dense.named_modules():
        if isinstance(module, torch.nn.Linear):
            n, k = module.weight.shape
            codes, scales = torch.randint(8, (n, k), dtype=torch.uint8), torch.rand(n, (k + 63) // 64) / 50
            arrays |= {f"{name}.weight": codes, f"{name}.weight:scales": scales}
            expected[name] = linear_from_packed(pack(codes, scales, bits=3, group_size=64)).dequantize()
    folder = tmp_path / str(ash.init().get_rank())
    dense.config.save_pretrained(folder)
    floats = {name: x for name, x in dense.state_dict().items() if "embed_tokens" not in name}
    np.savez(folder / "weights.npz", **{name: x.numpy() for name, x in (floats | arrays).items()})
    with added_file(sources, tmp_path, NPZ):
        one, split = ash.from_pretrained(folder), ash.from_pretrained(folder, ash.init(), shares=(2, 0, 1))
    assert all(one.get_submodule(name).dequantize().equal(weight) for name, weight in expected.items())
    ids = padded_batch()["input_ids"]
    assert (split(ids).logits - one(ids).logits).norm() < 0.02 * one(ids).logits.norm()


@on(1)
def test_a_source_of_codes_warns_of_layers_that_it_holds_in_floats(tmp_path):
    dense, name = tiny_model(), "model.layers.0.mlp.down_proj.weight"
    arrays = {key: x.numpy() for key, x in dense.state_dict().items()}
    n, k = arrays[name].shape
    arrays |= {name: np.ones((n, k), np.uint8), f"{name}:scales": np.ones((n, (k + 63) // 64), np.float32)}
    dense.config.save_pretrained(tmp_path)
    np.savez(tmp_path / "weights.npz", **arrays)
    with added_file(sources, tmp_path, NPZ), pytest.warns(match="14 linear layer.* in floats, such as .*q_proj"):
        ash.from_pretrained(tmp_path)


@on(1)
def test_a_source_that_cannot_read_floats_is_refused(tmp_path):
    dense = tiny_model()
    dense.config.save_pretrained(tmp_path)
    np.savez(tmp_path / "weights.npz", **{name: x.numpy() for name, x in dense.state_dict().items()})
    misspelt = NPZ.replace("def read_floats", "def read_float")
    with added_file(sources, tmp_path, misspelt), pytest.raises(TypeError, match="read_floats"):
        ash.from_pretrained(tmp_path)
