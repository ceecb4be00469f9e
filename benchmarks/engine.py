"""The engine at 4 bits on 2 cores: on 2 ranks, under `model.generate`, against the memory's speed, and beside a busy
process."""

import subprocess
import sys

import torch
from transformers import DynamicCache

import anyshard as ash
from anyshard.convert.formats.folder import ModelFolder
from anyshard.decoder import PAGE_TOKENS
from benchmarks import bandwidth
from benchmarks.contenders import Anyshard, Case, Rates, best_rates, gguf_file, quantized_folder
from benchmarks.llama_cpp_peer import LlamaCpp
from benchmarks.timing import interleaved, print_table

CASES = {"1.7B": Case(1, 256, 3, 24), "135M": Case(1, 256, 5, 64), "Granite": Case(1, 256, 3, 32)}


class ModelGenerate:
    """A contender that runs transformers' loop on the model from `from_pretrained`."""

    def __init__(self, model: str) -> None:
        self._model = ash.from_pretrained(quantized_folder(model))

    def prepare(self, requests: int, tokens: int) -> None:
        self._cache = DynamicCache()

    def release(self) -> None:
        del self._cache

    def read_prompts(self, prompts: list[list[int]]) -> None:
        self._ids = torch.tensor(prompts)
        self.decode(1)

    def decode(self, steps: int) -> None:
        inputs = {"input_ids": self._ids, "attention_mask": torch.ones_like(self._ids), "cache": self._cache}
        self._ids = self._model.generate(**inputs, max_new_tokens=steps, eos_token_id=None, do_sample=False)


def rows_of(model: str, found: dict[str, Rates], base: str) -> list[list[str]]:
    """The base's rates, and the others' with their ratios to it."""
    rows = []
    for phase, title in enumerate(("prompt", "decoding")):
        own = found[base][phase]
        others = [f"{each[phase]:.1f} ({each[phase] / own:.2f})" for name, each in found.items() if name != base]
        rows.append([f"{model}, {title}", f"{own:.1f}", *others])
    return rows


def ways_to_run(model: str) -> list[list[str]]:
    folder = quantized_folder(model)
    with ash.LLM(folder, speculation=False) as one, ash.LLM(folder, 2, speculation=False) as two:
        contenders = {"one": [Anyshard(one)], "two": [Anyshard(two)], "generate": [ModelGenerate(model)]}
        return rows_of(model, best_rates(contenders, CASES[model]), "one")


def beside_a_busy_process(model: str) -> list[list[str]]:
    """llama.cpp's threads wait for each other, so one thread may be its best setting here."""
    peers = [LlamaCpp(gguf_file(model), flash, threads) for flash in (False, True) for threads in (1, 2)]
    with (
        ash.LLM(quantized_folder(model), speculation=False) as llm,
        subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy,
    ):
        try:
            case = Case(1, 64, 3, CASES[model].steps // 4)
            return rows_of(model, best_rates({"llama.cpp": peers, "anyshard": [Anyshard(llm)]}, case), "llama.cpp")
        finally:
            busy.kill()


def share_of_bandwidth() -> list[list[str]]:
    folder, tokens, prompt = quantized_folder("1.7B"), 16, list(range(100, 340))
    config = ModelFolder(folder).config()
    cache_bytes = 4 * PAGE_TOKENS * config.num_hidden_layers * 2 * config.num_key_value_heads * config.head_dim * 2
    weight_bytes = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    with ash.LLM(folder, speculation=False) as llm:
        decode = {"decoding": lambda: llm.generate([prompt], tokens, ignore_eos=True)}
        seconds = interleaved(decode | bandwidth.readers(), rounds=21)
    ours = tokens * (weight_bytes + cache_bytes) / seconds.pop("decoding") / 1e9
    rates = {name: bandwidth.NBYTES / each / 1e9 for name, each in seconds.items()}
    ways = {"`torch.sum`": rates["torch.sum"], "The fastest loop": max(rates.values())}
    return [[name, f"{rate:.1f}", f"{ours:.1f}", f"{ours / rate:.0%}"] for name, rate in ways.items()]


if __name__ == "__main__":
    torch.set_num_threads(2)
    header = ["Tokens per second at 256", "`LLM`", "2 ranks of one thread", "`model.generate`"]
    print_table(header, [row for model in CASES for row in ways_to_run(model)])
    print_table(["Memory read by", "GB/s", "1.7B decoding, GB/s", "Share"], share_of_bandwidth())
    header = ["Tokens per second at 64, beside a busy process", "llama.cpp", "anyshard"]
    print_table(header, [row for model in ("1.7B", "135M") for row in beside_a_busy_process(model)])
