"""Each GGUF type, on rows from llama.cpp's quantizer, against the gguf package's own floats."""

import itertools
from contextlib import ExitStack

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

import anyshard as ash
from anyshard.convert.formats.foreign.codes import common_format
from anyshard.convert.formats.gguf.block_types import BLOCK_TYPES, codes_of
from anyshard.convert.formats.gguf.gguf_header import read_header
from anyshard.convert.formats.gguf.tensor_reader import TensorReader
from anyshard.quant import linear_from_packed
from tests.foreign.files import logits_of, rewrite_gguf, usual_error
from tests.foreign.samples import GGUF_DATA, IDS
from tests.quant.layers import relative_error
from tests.ranks import on

STORED = {each.name: np.array(each.data) for each in gguf.GGUFReader(GGUF_DATA / "types.gguf").tensors}
EXACT = (Type.Q4_0, Type.Q5_0, Type.Q8_0, Type.IQ4_NL, Type.MXFP4, Type.TQ1_0, Type.TQ2_0)
EXACT += (Type.Q2_K, Type.Q3_K, Type.Q4_K, Type.Q5_K, Type.Q6_K, Type.IQ4_XS, Type.IQ3_S)


def loaded(codes):
    return linear_from_packed(codes.packed(range(codes.codes.shape[1]))).dequantize().numpy()


def share_of_own_error(kind, found):
    reference = gguf.dequantize(STORED[kind.name], kind)
    return np.linalg.norm(found - reference) / np.linalg.norm(reference - STORED["F32"])


@pytest.mark.parametrize("kind", BLOCK_TYPES, ids=lambda kind: kind.name)
def test_the_weights_are_the_files(kind):
    share = share_of_own_error(kind, loaded(codes_of(kind, torch.from_numpy(STORED[kind.name]))))
    assert share == 0 if kind in EXACT else share < 0.1


@pytest.mark.parametrize("kind", BLOCK_TYPES, ids=lambda kind: kind.name)
def test_the_product_is_that_of_the_files_weights(kind):
    codes, x = codes_of(kind, torch.from_numpy(STORED[kind.name])), torch.randn(9, STORED["F32"].shape[1])
    layer = linear_from_packed(codes.packed(range(x.shape[1])))
    assert relative_error(layer(x), x @ torch.from_numpy(gguf.dequantize(STORED[kind.name], kind)).T) < 0.01
    assert torch.cat([layer(row[None]) for row in x]).equal(layer(x))


@pytest.mark.parametrize(
    "kind", [each for each in BLOCK_TYPES if each.name[-1] == "K" or each.name[:3] in ("IQ2", "IQ3", "IQ4")]
)
def test_a_type_keeps_about_its_size(kind):
    weights, nbytes = gguf.GGML_QUANT_SIZES[kind]
    growth = BLOCK_TYPES[kind].format.sized(16, weights).nbytes / (16 * nbytes)
    assert growth < (1.61 if kind.name[:3] in ("IQ2", "IQ3") else 1.05)


@pytest.mark.parametrize("pair", ["Q4_0 Q8_0", "Q4_K Q5_0", "Q3_K Q6_K", "Q2_K Q3_K", "Q5_K Q6_K", "IQ2_S Q4_K"])
def test_two_types_can_share_a_matrix(pair):
    parts = {Type[name]: codes_of(Type[name], torch.from_numpy(STORED[name])) for name in pair.split()}
    shared = common_format({each.format for each in parts.values()})
    assert all(share_of_own_error(kind, loaded(each.widened(shared))) < 0.1 for kind, each in parts.items())


def model_of_k_and_iq_types(path, **options):
    """The tiny Llama, 8 times as wide, with matrices of blocks that are drawn from each type's rows in turn."""
    kinds = itertools.cycle(each for each in BLOCK_TYPES if each.name[-1] == "K" or each.name[:2] == "IQ")
    rng, tensors = np.random.default_rng(0), {}
    for each in gguf.GGUFReader(GGUF_DATA / "llama.gguf").tensors:
        if each.data.ndim == 1:
            tensors[each.name] = np.tile(each.data, 8)
        else:
            rows = STORED[(kind := next(kinds)).name]
            blocks = rows.reshape(2 * len(rows), -1)
            outputs = len(each.data) * (8 if each.name.startswith("blk") else 1)
            tensors[each.name] = blocks[rng.integers(len(blocks), size=outputs)], kind
    sizes = {"embedding_length": 256, "feed_forward_length": 256, "rope.dimension_count": 64}
    sizes |= {"attention.key_length": 64, "attention.value_length": 64}
    changes = {f"llama.{name}": size for name, size in sizes.items()}
    return rewrite_gguf("llama", path, changes=changes, extra=tensors, **options)


@on(3)
def test_a_model_of_k_and_iq_types_on_any_split(tmp_path):
    mesh = ash.init()
    path = model_of_k_and_iq_types(tmp_path / f"{mesh.get_rank()}.gguf")
    floats = model_of_k_and_iq_types(tmp_path / f"floats-{mesh.get_rank()}.gguf", rounds_only=True)
    expected = logits_of(ash.from_pretrained(path), IDS)
    assert usual_error(expected, logits_of(ash.from_pretrained(floats), IDS)) < 0.03
    for shares in (1, 1, 1), (5, 0, 2):
        assert logits_of(ash.from_pretrained(path, mesh, shares=shares), IDS).equal(expected)
    assert usual_error(logits_of(ash.from_pretrained(path, mesh, dtype="float64"), IDS), expected) < 0.03


@pytest.mark.parametrize("kind", [Type.Q4_1, Type.Q5_1])
def test_a_group_of_equal_weights_keeps_them(kind):
    weights = np.repeat(np.array([[0.5, -0.25, 0, 3]], np.float32), 32, axis=1)
    weights[0, -1] += 1e-5
    data = gguf.quantize(weights, kind)
    np.testing.assert_allclose(loaded(codes_of(kind, torch.from_numpy(data))), gguf.dequantize(data, kind), rtol=1e-5)


@pytest.mark.parametrize("name", ["NVFP4", "Q1_0"])
def test_a_type_that_is_lacking_is_named(name):
    with ExitStack() as files, pytest.raises(ValueError, match=f"is {name} of shape .* cannot read"):
        TensorReader(read_header(GGUF_DATA / "types.gguf").tensors, files)[name]
