"""A model is converted once, and no fault of the cache changes an answer or keeps a model from loading."""

import errno
import gc
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import psutil
import pytest

import anyshard as ash
from anyshard.convert.formats.opening import find_model, folder_of
from anyshard.convert.writing import FolderWriter
from anyshard.quality.quantizing import write_quantized
from anyshard.spec.widths import Widths
from anyshard.store import conversion_cache
from anyshard.store.conversion_cache import list_entries
from tests.ranks import started_ranks
from tests.tiny import save_with_tokenizer, tiny_model


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYSHARD_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def conversions():
    with mock.patch.object(FolderWriter, "write_weights", autospec=True, side_effect=FolderWriter.write_weights) as spy:
        yield spy


@pytest.fixture
def folder(tmp_path):
    return save_with_tokenizer(tmp_path / "model")


def answer(folder, bits=4, **options):
    with ash.LLM(folder, bits=bits, **options) as llm:
        return llm.generate("hello", 6, logprobs=True, ignore_eos=True)[0]


def weights_in(cache):
    (path,) = cache.glob("*/*.safetensors")
    return path


def test_each_set_of_options_is_converted_once_for_any_ranks(folder, conversions):
    expected = answer(folder)
    assert answer(folder) == answer(folder, shares=(1, 3)) == answer(folder, ranks=2, split="layers") == expected
    assert conversions.call_count == 1
    for options in {"bits": 5}, {"group_size": 64}, {"layer_bits": {"*.down_proj": 8}}:
        assert answer(folder, **options) != expected
    assert conversions.call_count == len(list_entries()) == 4


def test_a_source_that_has_changed_replaces_its_entry(folder, tmp_path):
    before, times = answer(folder), (folder / "model.safetensors").stat()
    tiny_model(seed=1).save_pretrained(tmp_path / "other")
    with open(folder / "model.safetensors", "r+b") as file:
        file.write((tmp_path / "other" / "model.safetensors").read_bytes())
    os.utime(folder / "model.safetensors", ns=(times.st_atime_ns, times.st_mtime_ns))
    after = answer(folder)
    assert len(list_entries()) == 1 and before != after == answer(shutil.copytree(folder, tmp_path / "copy"))


def test_a_source_that_is_swapped_before_it_is_read_is_not_kept_under_the_first_ones_key(folder, tmp_path):
    other, link = shutil.copytree(folder, tmp_path / "other"), tmp_path / "link"
    tiny_model(seed=1).save_pretrained(other)
    link.symlink_to(folder)

    def swap_first(source):
        link.unlink()
        link.symlink_to(other)
        return folder_of(source)

    with mock.patch("anyshard.convert.converting.folder_of", swap_first), pytest.warns(match="files changed"):
        swapped = answer(link)
    assert answer(folder) != swapped == answer(other)


def test_callers_that_come_together_share_one_conversion(folder, conversions):
    with ThreadPoolExecutor(3) as callers:
        first, *others = callers.map(answer, [folder] * 3)
    assert others == [first] * 2 and conversions.call_count == 1


@pytest.mark.parametrize("name", ["quantized-00000.safetensors", "anyshard-spec.json", "anyshard-tokenizer.json"])
@pytest.mark.parametrize("damage", ["a bit", "cut", "deleted"])
def test_a_damaged_entry_is_converted_again(name, damage, folder, cache, conversions):
    expected, (path,) = answer(folder), cache.glob(f"*/{name}")
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data[: len(data) // 2] if damage == "cut" else data)
    if damage == "deleted":
        path.unlink()
    assert answer(folder) == answer(folder) == expected and conversions.call_count == 2


def test_a_stopped_conversion_leaves_nothing(folder, cache):
    with (
        mock.patch("anyshard.convert.writing.write_index", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        answer(folder)
    assert not any(path.is_dir() for path in cache.iterdir())
    (killed := cache / f".{'0' * 16}.partial_x").mkdir()
    answer(folder)
    assert not killed.exists()


def test_the_entry_that_was_used_longest_ago_makes_room(folder, monkeypatch):
    for bits in 4, 5, 4:
        answer(folder, bits)
    monkeypatch.setenv("ANYSHARD_CACHE_LIMIT", f"{sum(each.nbytes for each in list_entries())}B")
    answer(folder, 3)
    assert [each.label.rpartition(", ")[2] for each in list_entries()] == ["4 to 6 bits", "3 to 5 bits"]


@pytest.mark.parametrize("fault", ["no folder", "no room", "fills up"])
def test_a_model_loads_when_the_cache_cannot_keep_it(fault, folder, cache, monkeypatch):
    expected = answer(folder)
    shutil.rmtree(cache)
    if fault == "no folder":
        cache.touch()
    elif fault == "no room":
        monkeypatch.setattr(conversion_cache, "_SPARE_BYTES", 10**18)
    else:
        monkeypatch.setattr(
            "anyshard.convert.writing.write_index", mock.Mock(side_effect=OSError(errno.ENOSPC, "full"))
        )
    with pytest.warns(UserWarning, match="cannot keep the model"):
        assert answer(folder, ranks=2) == expected
    assert not list_entries()


@pytest.mark.filterwarnings("error")
def test_a_limit_of_zero_turns_it_off(folder, monkeypatch):
    monkeypatch.setenv("ANYSHARD_CACHE_LIMIT", "0")
    assert answer(folder).tokens and not list_entries()


def test_ranks_map_one_file_and_outlive_its_deletion(folder, cache):
    expected, path = answer(folder), weights_in(cache)
    with started_ranks(lambda: ash.LLM(folder, 2, bits=4)) as (llm, processes):
        for process in psutil.Process(), processes[1]:
            assert str(path) in [each.path for each in process.memory_maps()]
        shutil.rmtree(cache)
        assert llm.generate("hello", 6, logprobs=True, ignore_eos=True) == [expected]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("change", [lambda path: os.truncate(path, 100), lambda path: os.utime(path, (0, 0))])
def test_a_mapped_file_that_changes_is_an_error(change, ranks, folder, cache):
    with ash.LLM(folder, ranks, bits=4) as llm:
        llm.generate("hello", 2)
        change(weights_in(cache))
        for _ in range(2):
            with pytest.raises(RuntimeError, match="quantized-00000.safetensors changed"):
                llm.generate("other", 2)


def test_a_limit_with_no_unit_is_refused_and_deletes_nothing(folder, monkeypatch):
    answer(folder)
    monkeypatch.setenv("ANYSHARD_CACHE_LIMIT", "50")
    with pytest.raises(ValueError, match="needs a unit"):
        answer(folder, 5)
    assert len(list_entries()) == 1


@pytest.mark.parametrize(
    "name, is_setting", [("LICENSE.txt", False), ("evals/config.json", False), ("added_tokens.json", True)]
)
def test_a_quantized_folder_is_converted_again_only_for_a_new_setting(name, is_setting, folder, tmp_path):
    write_quantized(find_model(folder), Widths(4), quantized := tmp_path / "quantized")
    (quantized / name).parent.mkdir(exist_ok=True)
    (quantized / name).write_text("{}")
    assert answer(quantized).tokens and len(list_entries()) == is_setting


@pytest.mark.parametrize("ranks", [1, 2])
def test_closing_lets_go_of_the_weights(ranks, folder, cache):
    answer(folder)
    gc.collect()
    gc.disable()
    try:
        with ash.LLM(folder, ranks, bits=4) as llm:
            llm.generate("hello", 2)
        held = [each.path for each in (*psutil.Process().open_files(), *psutil.Process().memory_maps())]
    finally:
        gc.enable()
    assert str(weights_in(cache)) not in held
