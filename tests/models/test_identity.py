"""Files that do not belong together, on one host or across several, are named before they give a number."""

import json
import shutil

import pytest
import torch

import anyshard as ash
from anyshard.cli import app
from tests.paths import DATA
from tests.ranks import on
from tests.tiny import tiny_model


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Two models that differ in one number, in floats and quantized.

    It lies in the last layer, as any other would change the column scales of those after it.
    """
    root, model = tmp_path_factory.mktemp("models"), tiny_model("qwen2")
    model.save_pretrained(root / "a in pieces", max_shard_size="50KB")
    for name in ("a", "b"):
        model.save_pretrained(root / name)
        with pytest.raises(SystemExit, match="0"):
            app(["quantize", str(root / name), "-o", str(root / f"{name}-4")])
        model.lm_head.weight.data[0, 0] += 1
    return root


@pytest.mark.parametrize("suffix", ["", "-4"])
@on(3)
def test_ranks_whose_folders_differ_in_one_number(suffix, root, tmp_path):
    mesh = ash.init()
    with pytest.raises(ValueError, match="disagree on the checksum of lm_head.weight"):
        ash.from_pretrained(root / f"{'aba'[mesh.get_rank()]}{suffix}", mesh)
    own_copy = shutil.copytree(root / f"a{suffix}", tmp_path / str(mesh.get_rank()))
    ash.from_pretrained(own_copy, mesh)


@on(2)
def test_the_same_weights_in_other_files_are_accepted(root):
    mesh = ash.init()
    model = ash.from_pretrained(root / ("a in pieces" if mesh.get_rank() else "a"), mesh)
    assert model.lm_head.weight.full_tensor().equal(tiny_model("qwen2").lm_head.weight)


def assert_both_name(folder, message):
    with pytest.raises(ValueError, match=message):
        ash.from_pretrained(folder)
    with pytest.raises(ValueError, match=message):
        app(["inspect", str(folder), "--verify"])


def test_a_file_from_another_quantized_model(root, tmp_path):
    folder = shutil.copytree(root / "a-4", tmp_path / "mixed")
    (other,) = [x for x in (root / "b-4").glob("*.safetensors") if x.read_bytes() != (folder / x.name).read_bytes()]
    shutil.copy(other, folder)
    assert_both_name(folder, other.name)


@pytest.mark.parametrize("stored", ["quantized-folder-v1", "quantized-folder-v1-digests"])
def test_a_file_that_is_dropped_from_the_list(stored, tmp_path):
    folder = shutil.copytree(DATA / stored, tmp_path / "short")
    index = json.loads((folder / "anyshard.json").read_text())
    dropped = index["files"].pop(1)
    (folder / "anyshard.json").write_text(json.dumps(index))
    assert_both_name(folder, dropped)


def test_a_changed_config_is_named(root, tmp_path):
    folder = shutil.copytree(root / "a-4", tmp_path / "edited")
    (folder / "config.json").write_text((folder / "config.json").read_text().replace("10000.0", "500.0"))
    with pytest.warns(UserWarning, match="config.json of .* changed"):
        ash.from_pretrained(folder)
    with pytest.raises(ValueError, match="config.json of .* changed"):
        app(["inspect", str(folder), "--verify"])


@pytest.mark.filterwarnings("error")
def test_a_stored_folder_with_digests_opens():
    old, new = (ash.from_pretrained(DATA / name) for name in ("quantized-folder-v1", "quantized-folder-v1-digests"))
    torch.testing.assert_close(new.state_dict(), old.state_dict(), rtol=0, atol=0)
