"""Loading gives the model that the files hold or an error, and leaves the rest of the process alone."""

import codecs
import json
import os
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaModel

import anyshard as ash
from anyshard.convert.formats.opening import find_model
from anyshard.quality.quantizing import write_quantized
from anyshard.spec.widths import Widths
from tests.families.compare import random_model
from tests.tiny import save_with_tokenizer, tiny_model


@pytest.fixture
def folder(tmp_path):
    return save_with_tokenizer(tmp_path / "model")


def on_another_thread(function):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def test_another_thread_is_untouched_at_each_step(folder):
    def observe():
        with pytest.raises(UserWarning):
            warnings.warn("heard", stacklevel=1)
        weight = nn.Linear(1, 1).weight
        seen.append((weight.device.type, weight.dtype, torch.get_default_dtype(), torch.get_num_threads()))
        draws.append(torch.rand(()).item())

    def pausing(function):
        return lambda *args, **kwargs: (on_another_thread(observe), function(*args, **kwargs))[1]

    seen, draws, steps = [], [], {name: pausing(getattr(LlamaModel, name)) for name in ("__init__", "forward")}
    with warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("error", "heard")
        torch.manual_seed(0)
        with mock.patch.multiple(LlamaModel, **steps):
            ash.from_pretrained(folder, bits=8, dtype="bfloat16")
        count = len(draws)
        torch.manual_seed(0)
        for _ in range(count):
            on_another_thread(observe)
    assert count >= 4 and len(set(seen)) == 1 and draws[:count] == draws[count:]


def test_two_threads_load_as_one_after_the_other(folder):
    def state(dtype):
        start.wait()
        return ash.from_pretrained(folder, bits=8, dtype=dtype).state_dict()

    dtypes, start = ["float32", "bfloat16"] * 4, threading.Barrier(1)
    expected, filters = list(map(state, dtypes[:2])), list(warnings.filters)
    start = threading.Barrier(2)
    with ThreadPoolExecutor(2) as threads:
        torch.testing.assert_close(list(threads.map(state, dtypes)), expected * 4, rtol=0, atol=0)
    assert torch.get_default_dtype() is torch.float32 and warnings.filters == filters


@pytest.mark.parametrize("family", ["xglm", "gptj", "gpt_neo", "diffllama"])
def test_tensors_that_take_the_default_dtype_get_the_models(tmp_path, family):
    random_model(family).save_pretrained(tmp_path)
    models = (
        load(tmp_path, dtype=torch.bfloat16) for load in (ash.from_pretrained, AutoModelForCausalLM.from_pretrained)
    )
    torch.testing.assert_close(*(each(torch.tensor([[5, 6, 7]])).logits for each in models), rtol=0, atol=0)


def test_a_source_that_is_overwritten_while_it_is_quantized(folder, tmp_path):
    def overwrite(stage, *_):
        if stage != "measuring":
            with open(folder / "model.safetensors", "r+b") as file:
                file.seek(-8, os.SEEK_END)
                file.write(bytes(8))

    with pytest.raises(ash.CheckpointError, match="changed while it was being read"):
        write_quantized(find_model(folder), Widths(4), tmp_path / "small", overwrite)
    assert not (tmp_path / "small" / "anyshard.json").exists()


@pytest.mark.parametrize("name", ["model.layers.0.self_attn.q_proj.bias", "model.layers.1.self_attn.q_norm.weight"])
def test_a_part_of_a_layer_that_the_config_denies(tmp_path, name):
    tiny_model("mistral").save_pretrained(tmp_path)
    save_file(load_file(tmp_path / "model.safetensors") | {name: torch.ones(72)}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=f"holds {name}, which its config has no place for"):
        ash.from_pretrained(tmp_path)


def test_a_model_that_cannot_fit_is_refused_first(folder):
    config = json.loads((folder / "config.json").read_text())
    with (
        mock.patch("anyshard.convert.memory_check.free_memory", return_value=100_000),
        mock.patch("psutil.swap_memory") as swap,
    ):
        swap.return_value.free = 0
        with pytest.raises(ValueError, match="memory is free: use --bits 4"):
            ash.LLM(folder)
        assert ash.from_pretrained(folder, bits=4).config.vocab_size == config["vocab_size"]


def test_settings_with_byte_order_marks(folder):
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    answers = []
    for _ in range(2):
        with ash.LLM(folder) as llm:
            answers.append(llm.chat([{"role": "user", "content": "hi"}], max_new_tokens=5))
        for path in (*folder.glob("*.json"), folder / "chat_template.jinja"):
            path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    assert answers[0] == answers[1]


def test_the_chat_template_of_a_processor_or_of_an_adapter(folder, tmp_path):
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "the base's"}))
    get_peft_model(tiny_model(), LoraConfig(target_modules=["q_proj"])).save_pretrained(adapter := tmp_path / "adapter")
    assert find_model(folder, adapter=adapter).tokenizer().chat_template == "the base's"
    (adapter / "chat_template.jinja").write_text("its own")
    assert find_model(folder, adapter=adapter).tokenizer().chat_template == "its own"
    AutoTokenizer.from_pretrained(folder, eos_token="!", chat_template="with its tokenizer").save_pretrained(adapter)
    tokenizer = find_model(folder, adapter=adapter).tokenizer()
    assert (tokenizer.chat_template, tokenizer.eos_token) == ("with its tokenizer", "!")


@pytest.mark.parametrize("family", ["mistral", "llama"])
def test_mistrals_tokenizers_get_their_template_and_their_regex(tmp_path, family):
    with mock.patch.object(AutoTokenizer, "from_pretrained") as load:
        find_model(save_with_tokenizer(tmp_path, family=family)).tokenizer()
    assert load.call_args.kwargs["mistral_format"] is False
    assert load.call_args.kwargs.get("fix_mistral_regex", False) == (family == "mistral")
