"""From the start of a process to the first token of an answer, for SmolLM2-1.7B, beside llama-cpp-python."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from benchmarks.contenders import MODELS
from benchmarks.gguf_files import file_of
from benchmarks.timing import print_table

ROUNDS, FIRST_ROUNDS = 15, 3
QUESTION = "What is the capital of France?"
COMMAND = str(Path(sys.executable).with_name("anyshard"))
# Each prints as soon as it has the first token.
PEER = """
import sys, llama_cpp
parameters = llama_cpp.llama_model_default_params()
parameters.use_extra_bufts = sys.argv[3] == "repack"
llama_cpp.llama_cpp.llama_model_default_params = lambda: parameters
model = llama_cpp.Llama(sys.argv[1], n_threads=2, n_threads_batch=2, verbose=False)
for chunk in model.create_chat_completion([{"role": "user", "content": sys.argv[2]}], stream=True, max_tokens=1):
    print(chunk["choices"][0]["delta"].get("content", ""), end="", flush=True)
"""
PYTHON = """
import sys, anyshard
print(anyshard.LLM(sys.argv[1]).chat([{"role": "user", "content": sys.argv[2]}], max_new_tokens=1).text, flush=True)
"""
MEMORY = """
import sys, psutil, anyshard
with anyshard.LLM(sys.argv[1], int(sys.argv[2])) as llm:
    (answer,) = llm.generate([range(100, 2100)], 48, ignore_eos=True)
    info, processes = llm._client.info, [psutil.Process(), *psutil.Process().children()]
    cache = (answer.prompt_tokens + len(answer.tokens)) * 4 * 10**9 / info.cache_tokens
    print(sum(each.memory_full_info().pss for each in processes) - sum(info.weight_bytes) - cache)
"""


def seconds_to_output(command: list[str]) -> float:
    start = time.perf_counter()
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as run:
        assert run.stdout and run.stdout.read(1), command
        seconds = time.perf_counter() - start
        run.communicate(timeout=60)
    return seconds


def generate(*flags: str) -> list[str]:
    return [COMMAND, "generate", *flags, "--prompt", QUESTION, "--max-new-tokens", "1"]


def first_run(command: list[str]) -> float:
    shutil.rmtree(os.environ["ANYSHARD_CACHE"], ignore_errors=True)
    return seconds_to_output(command)


def main() -> None:
    path = str(file_of("Q4_K_M"))
    own = {
        "`generate`, the Q4_K_M file": generate(path),
        "`generate`, the hub's name with `--bits 4`": generate(MODELS["1.7B"], "--bits", "4"),
        "`generate`, the file on 2 ranks": generate(path, "--ranks", "2"),
        "`LLM.chat`, the file": [sys.executable, "-c", PYTHON, path, QUESTION],
    }
    peers = {way: [sys.executable, "-c", PEER, path, QUESTION, way] for way in ("repack", "map")}
    first = {name: statistics.median(first_run(own[name]) for _ in range(FIRST_ROUNDS)) for name in list(own)[:2]}
    times = defaultdict(list)
    for _ in range(ROUNDS + 1):
        for name, command in (own | peers | {"help": [COMMAND, "--help"]}).items():
            times[name].append(seconds_to_output(command))
    median = {name: statistics.median(each[1:]) for name, each in times.items()}
    rows = []
    for name in own:
        ratios = (f"{median[way]:.2f} s ({median[way] / median[name]:.2f})" for way in peers)
        rows.append([name, f"{first[name]:.1f} s" if name in first else "", f"{median[name]:.2f} s", *ratios])
    print_table(["To the first token", "First run", "Later runs", "llama-cpp-python", "The same, not repacking"], rows)
    one, two = (float(subprocess.check_output([sys.executable, "-c", MEMORY, path, ranks])) / 1e6 for ranks in "12")
    print(f"`anyshard --help` takes {median['help']:.2f} s.")
    print(f"Beyond the weights and the KV cache, one rank takes {one:.0f} MB, and two take {two:.0f} MB in all.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="build") as folder:
        os.environ["ANYSHARD_CACHE"] = folder
        main()
