"""The native decoder on more and more cores, as threads of one rank and as ranks of one thread.

The model has random weights, at 4 bits, and SmolLM2-1.7B's shape. So it needs no network.
"""

import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import anyshard as ash
from anyshard.convert.formats.folder import ModelFolder
from anyshard.quality.quantizing import write_quantized
from anyshard.spec.widths import Widths
from anyshard.system.resources import usable_threads
from benchmarks import bandwidth
from benchmarks.contenders import CONVERTED, Anyshard, Case, best_rates
from benchmarks.timing import interleaved, print_table

CONFIG = LlamaConfig(
    hidden_size=2048, intermediate_size=8192, num_hidden_layers=24, vocab_size=49152, tie_word_embeddings=True
)
ONE, BATCH = Case(1, 128, 3, 8), Case(16, 8, 1, 2)


def random_folder() -> Path:
    if not (folder := CONVERTED / "random-1.7B").exists():
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16)
        model.to_empty(device="cpu").tie_weights()
        values = torch.randn(max(each.numel() for each in model.parameters())).mul(0.02).bfloat16()
        for parameter in model.parameters():
            parameter.data.copy_(values[: parameter.numel()].view_as(parameter) if parameter.ndim > 1 else 1)
        with tempfile.TemporaryDirectory() as floats:
            model.save_pretrained(floats)
            write_quantized(ModelFolder(floats), Widths(4), folder)
    return folder


def main() -> None:
    folder, cores = random_folder(), usable_threads()
    counts = [count for count in (1, 2, 4, 8, 16) if count <= cores]
    contenders, reading = {}, {}
    with ExitStack() as stack:
        for count in counts:
            torch.set_num_threads(count)  # which an LLM keeps, or divides among its ranks
            for ranks in {1, count}:
                llm = stack.enter_context(ash.LLM(folder, ranks, split="tensor", speculation=False))
                contenders[f"{ranks} x {count // ranks}"] = [Anyshard(llm)]
            reading[count] = bandwidth.NBYTES / min(interleaved(bandwidth.readers(count), 3).values())
        one, batch = best_rates(contenders, ONE), best_rates(contenders, BATCH)
    nbytes, table = sum(map(os.path.getsize, folder.glob("*.safetensors"))), []
    for name in contenders:
        ranks, threads = map(int, name.split(" x "))
        pairs = [(one[name].prompt, one["1 x 1"].prompt)]
        pairs += [(each[name].decoding, each["1 x 1"].decoding) for each in (one, batch)]
        limit = reading[ranks * threads]
        share = f"{one[name].decoding * nbytes / limit:.0%} of {limit / 1e9:.0f} GB/s"
        table.append([name, *(f"{rate:.1f} ({rate / alone:.1f})" for rate, alone in pairs), share])
    print_table(["Ranks x threads", "Prefill of 128", "Decoding 1", "Decoding 16", "Decoding 1, of bandwidth"], table)


if __name__ == "__main__":
    main()
