"""The time and memory that loading SmolLM2-1.7B-Instruct at 4 bits takes, in fresh processes."""

import resource
import statistics
import time

import psutil
import torch

import anyshard as ash
from benchmarks.contenders import quantized_folder
from benchmarks.timing import print_table


def load(source: str) -> tuple[float, float, float]:
    """Seconds to the first token, the peak of loading, and its target. The last two are in MB beyond imports."""
    import transformers.models.llama.modeling_llama  # noqa: F401

    from_pretrained, mesh = ash.from_pretrained, ash.init()
    imports, start = psutil.Process().memory_info().rss, time.perf_counter()
    model = from_pretrained(source, mesh if mesh.size() > 1 else None, bits=4)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - imports
    model.generate(torch.arange(100, 137)[None], max_new_tokens=1)
    share = sum(buffer.nbytes for buffer in model.buffers())
    return time.perf_counter() - start, peak / 1e6, (1.3 * share + 300e6) / 1e6


if __name__ == "__main__":
    sources = [
        ("A quantized folder", str(quantized_folder("1.7B")), 3),
        ("The bf16 files, one run", "HuggingFaceTB/SmolLM2-1.7B-Instruct", 1),
    ]
    table = []
    for title, source, rounds in sources:
        for ranks in (1, 2):
            runs = [[*map(max, zip(*ash.launch(load, source, ranks=ranks, timeout=600)))] for _ in range(rounds)]
            seconds, peak, target = map(statistics.median, zip(*runs))
            table.append([title, ranks, f"{seconds:.1f} s", f"{peak:.0f} MB", f"{target:.0f} MB"])
    print_table(["From", "Ranks", "First token", "Peak of a rank", "1.3x its weights + 300 MB"], table)
