"""Malformed files whose checksums are right, so that the parsers are reached. FUZZ_ROUNDS=100 runs them longer."""

import io
import json
import os
import pickle
import random
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.testing import assert_close

import anyshard as ash
from anyshard.checkpoint.manifest import NAME
from anyshard.checkpoint.structure import Encoder
from tests.checkpoint.test_files import numpy_values, others, sample, taken_apart, to_bytes, with_header
from tests.paths import DATA

pytestmark = pytest.mark.filterwarnings("ignore")
ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 1))
ODD_VALUES = [
    None, True, -1, 0, 1, 2, 3, 2**31, 2**40, 2**63, 2**70, 1.5, float("nan"), [], {}, [[]], {"a": ["list"]},
    "", ".", "../x", "a\0", "\ud800", "x" * 300, "F32", "qint8", "float64", "O", "<U0", "meta", "hpu", "cuda:9",
    "tensor", "parameter", "quantized", "blob", "numpy", "set", "size", "dict", "counter", "range", "device", "bytes",
]  # fmt: skip


def parts_of(node):
    yield node
    if isinstance(node, (dict, list)):
        for each in node.values() if isinstance(node, dict) else node:
            yield from parts_of(each)


def mutated(rng, node, donors=None):
    """A copy of some JSON with one part dropped, repeated, or replaced by an odd value or by another part."""
    if isinstance(node, str) and node[:1] in ("[", "{") and rng.random() < 0.9:
        return json.dumps(mutated(rng, json.loads(node)))
    donors = donors or list(parts_of(node))
    if isinstance(node, (dict, list)) and node and rng.random() < 0.9:
        keys = list(node) if isinstance(node, dict) else range(len(node))
        (key,), node = rng.choices(keys, [len(str(node[each])) for each in keys]), node.copy()
        if rng.random() < 0.05:
            del node[key]
        else:
            node[key] = mutated(rng, node[key], donors)
        return node
    near = node + rng.choice([-1, 1]) if type(node) is int else [node, node]
    return rng.choice([rng.choice(ODD_VALUES), rng.choice(ODD_VALUES), rng.choice(donors), near])


def loads(load, *args, **kwargs):
    """Whether it gives a value, which must then be one that could have been saved."""
    try:
        value = load(*args, **kwargs)
    except ash.CheckpointError:
        return False
    Encoder(value)
    return True


def test_a_header_and_its_structure(tmp_path):
    quantized = torch.quantize_per_channel(torch.ones(2, 3), torch.ones(2), torch.zeros(2).long(), 0, torch.qint8)
    more = [numpy_values, others, quantized, b"long" * 300, np.arange(6).reshape(2, 3), {1, (2, 3)}, Counter("ab")]
    rng, (table, data) = random.Random(0), taken_apart(to_bytes(sample() | {"more": more, "m": nn.Linear(1, 1)}))
    outcomes = []
    for trial in range(1500 * ROUNDS):
        (tmp_path / "file").write_bytes(candidate := with_header(mutated(rng, table), data))
        outcomes.append(loads(ash.load, io.BytesIO(candidate) if trial % 2 else tmp_path / "file"))
    assert 0.02 < np.mean(outcomes) < 0.4


def test_a_structure_that_is_matched_with_into():
    def training():
        model = nn.Sequential(nn.Linear(2, 2), nn.InstanceNorm1d(2), ash.QuantizedLinear(32, 1))
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "more": [torch.ones(2), 3]}

    state = training()
    state["model"][0](torch.ones(2)).sum().backward()
    state["optimizer"].step()
    rng, (table, data), refused = random.Random(0), taken_apart(to_bytes(state)), 0
    for _ in range(300 * ROUNDS):
        metadata = table["__metadata__"] | {"structure": mutated(rng, table["__metadata__"]["structure"])}
        into = training()
        # What those make of a state that has the right keys and shapes is up to them.
        into["model"].load_state_dict = into["optimizer"].load_state_dict = lambda _: None
        try:
            ash.load(io.BytesIO(with_header(table | {"__metadata__": metadata}, data)), into)
        except ValueError as error:
            assert isinstance(error, ash.CheckpointError) or "`into`" in str(error)
            refused += 1
    assert refused > 100 * ROUNDS


@pytest.mark.filterwarnings("ignore:.*values of their own")
@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_manifest(version, tmp_path):
    directory = shutil.copytree(DATA / f"sharded-v{version}", tmp_path / "copy")
    saved, expected, rng = ash.load(directory / NAME), ash.load_sharded(directory), random.Random(version)
    content, outcomes = json.loads(saved["manifest"]), []
    for trial in range(500 * ROUNDS):
        changed = mutated(rng, content) if trial % 20 else content
        manifest = saved | {"manifest": json.dumps(changed).encode()} if trial % 20 else mutated(rng, saved)
        (directory / NAME).write_bytes(to_bytes(manifest))
        try:
            outcomes.append(loads(ash.load_sharded, directory, keys=["x"] if trial % 2 else None))
        except ValueError as error:
            assert "has no 'x'" in str(error) or "holds none" in str(error)
            continue
        if outcomes[-1] and changed["structure"] == content["structure"]:
            assert_close(ash.load_sharded(directory), expected, rtol=0, atol=0)
    assert 0.01 < np.mean(outcomes) < 0.4


def with_other_bytes(rng, data):
    at = rng.randrange(len(data))
    opcode = rng.choice([pickle.LONG_BINPUT, pickle.BYTEARRAY8, pickle.BINBYTES8, pickle.BINGET, pickle.FRAME])
    byte = rng.choice([opcode, rng.randbytes(1), bytes([data[at] ^ 1 << rng.randrange(8)]), b""])
    return data[:at] + byte + data[at + 1 :]


def with_other_field(rng, data):
    index = pickle.loads(data)
    tensors = [each for each in index.state_dict_metadata.values() if hasattr(each, "chunks")]
    owner = rng.choice([index, *index.storage_data.values(), *tensors, *(each.chunks[0] for each in tensors)])
    sizes = [torch.Size(each) for each in ([], [0], [-1], [2, 3], [4, 5], [2**40, 5])]
    vars(owner)[rng.choice(list(vars(owner)))] = rng.choice(ODD_VALUES + sizes)
    return pickle.dumps(index)


def test_a_dcp_directory(tmp_path):
    state = {"x": torch.arange(20.0).view(4, 5), "more": {"lr": 0.1, "list": [torch.tensor(3), torch.ones(2).half()]}}
    dcp.save(state, checkpoint_id=tmp_path, no_dist=True)
    index, values, rng, outcomes = tmp_path / ".metadata", tmp_path / "__0_0.distcp", random.Random(0), []
    for file, change in [(index, with_other_bytes), (index, with_other_field), (values, with_other_bytes)]:
        original = file.read_bytes()
        for _ in range(150 * ROUNDS):
            file.write_bytes(change(rng, original))
            outcomes.append(loads(ash.load_sharded, tmp_path))
            if outcomes[-1] and file == values:  # the index has no checksum, and so may well give other keys
                assert_close(ash.load_sharded(tmp_path), state, rtol=0, atol=0)
        file.write_bytes(original)
    assert 0.02 < np.mean(outcomes) < 0.6
