"""How costs grow: each job at a usual size and at ten times that, on a tiny model, so that the overhead shows.

Each run has a process of its own, for its peak memory.
"""

import itertools
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import anyshard as ash
from anyshard import cli
from anyshard.engine.options import Options
from benchmarks.contenders import MODELS
from benchmarks.timing import print_table

ROUNDS = 3
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 16}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 32768}
_seconds: list[float] = []


@contextmanager
def timed() -> Iterator[None]:
    start = time.perf_counter()
    yield
    _seconds.append(time.perf_counter() - start)


def command(*arguments: object) -> None:
    sys.argv = ["anyshard", *map(str, arguments)]
    with timed(), redirect_stdout(sys.stderr):
        try:
            cli.main()
        except SystemExit as ending:
            if ending.code:
                raise


def json_lines(folder: Path, size: int) -> None:
    lines = (json.dumps({"prompt": f"Line {index}", "max_new_tokens": 4}) for index in range(size))
    (path := folder / "lines.jsonl").write_text("\n".join(lines))
    command("generate", folder / "llama", "--bits", 8, "--jsonl", "--prompt-file", path)


def answer(folder: Path, size: int, **options: Any) -> None:
    with ash.LLM(folder / "llama", bits=8, speculation=False) as llm, timed():
        llm.generate(["Hello"], size, ignore_eos=True, **options)


def penalties(folder: Path, size: int) -> None:
    answer(folder, size, repetition_penalty=1.2, frequency_penalty=0.5)


def no_text(folder: Path, size: int) -> None:
    answer(folder, size, logit_bias={1: 100})


def cancelling(folder: Path, size: int) -> None:
    with ash.LLM(folder / "llama", bits=8) as llm:
        streams = llm._client.start([[5, 6]] * size, Options(max_new_tokens=1000, ignore_eos=True), streams=False)
        with timed():
            for stream in reversed(streams):
                stream.close()
            llm.generate([[5]], 1)


def behind_others(folder: Path, size: int) -> None:
    with ash.LLM(folder / "llama", bits=8) as llm:
        options = Options(max_new_tokens=size, ignore_eos=True)
        others = [llm._client.start([[5, 6]] * 128, options, streams=False) for _ in range(2)]
        time.sleep(0.1)
        with timed():
            llm.generate([[5]], 1)
        for stream in itertools.chain(*others):
            stream.close()


def saves(folder: Path, size: int) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as runs, timed():
        checkpoints = ash.Checkpoints(runs, keep=None)
        for step in range(size):
            checkpoints.save({"weight": torch.ones(8)}, step)


def float_prompt(folder: Path, size: int) -> None:
    with ash.LLM(folder / "gemma2") as llm, timed():
        llm.generate([[5] * size], 1)


def calibration(folder: Path, size: int) -> None:
    (path := folder / "text.txt").write_text("A line of ordinary text. " * 40 * size)
    with tempfile.TemporaryDirectory(dir=folder) as output:
        flags = "--bits", 4, "--calibrate", "--tokens", 512, "--text", path, "-o", Path(output, "model")
        command("quantize", folder / "llama", *flags)


JOBS: dict[str, tuple[Callable[[Path, int], None], int]] = {
    "Lines of `--jsonl`, with loading": (json_lines, 500),
    "Tokens under penalties": (penalties, 500),
    "Tokens that have no text": (no_text, 500),
    "Prompts that are cancelled": (cancelling, 2000),
    "Tokens of 256 answers, which one more waits behind": (behind_others, 100),
    "Saves with `keep=None`": (saves, 50),
    "Tokens of a float Gemma 2's prompt": (float_prompt, 1000),
    "kB of `quantize --text`, for 512 tokens": (calibration, 1600),
}


def measure(name: str, folder: str, size: int) -> list[str]:
    arguments = [sys.executable, "-m", "benchmarks.growth", name, folder, str(size)]
    runs = [json.loads(subprocess.run(arguments, capture_output=True, check=True).stdout) for _ in range(ROUNDS)]
    seconds, megabytes = map(statistics.median, zip(*runs))
    return [f"{size:,}", f"{seconds:.3f}", f"{megabytes:.0f}"]


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODELS["135M"])
    with tempfile.TemporaryDirectory() as folder:
        for family in ("llama", "gemma2"):
            config = AutoConfig.for_model(family, vocab_size=len(tokenizer), **SIZES, **HEADS)
            AutoModelForCausalLM.from_config(config).save_pretrained(Path(folder, family))
            tokenizer.save_pretrained(Path(folder, family))
        rows = [
            [name, *measure(name, folder, size), *measure(name, folder, 10 * size)] for name, (_, size) in JOBS.items()
        ]
    print_table(["Job", *["Size", "Seconds", "Peak MB"] * 2], rows)


if __name__ == "__main__":
    if sys.argv[1:]:
        JOBS[sys.argv[1]][0](Path(sys.argv[2]), int(sys.argv[3]))
        print(json.dumps([*_seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000]))
    else:
        main()
