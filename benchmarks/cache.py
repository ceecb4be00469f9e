"""What the native decoder's cache loses: KL divergence from float32, beside the same weights with a float cache."""

from collections.abc import Callable

import torch

import anyshard as ash
from anyshard._kernels import kernel_set
from anyshard._native import Cache, Segment
from anyshard.decoder import Decoder, count_pages
from anyshard.hf.fast_path.module_weights import ModuleWeights, formats_in
from anyshard.models.describing import native_spec
from anyshard.transport.groups import SingleProcess
from benchmarks.contenders import MODELS
from benchmarks.divergence import Judge, logits_of
from benchmarks.timing import print_table


def native_logits(decoder: Decoder, bits: int) -> Callable[[torch.Tensor], torch.Tensor]:
    def logits(ids: torch.Tensor) -> torch.Tensor:
        count = len(ids)
        segment = Segment(pages=range(count_pages(count)), first_slot=0, count=count, outputs=count)
        cache = Cache(decoder.kv_shapes(bits))
        return torch.from_numpy(decoder.step(cache, [segment], ids.tolist(), range(count), count, threads=2))

    return logits


def row(name: str, bits: int) -> list[str]:
    judge, model = Judge(MODELS[name]), ash.from_pretrained(MODELS[name], bits=bits)
    spec, weights = native_spec(model, formats_in(model)), ModuleWeights(model, 0, [1])
    decoder = Decoder(spec, weights, kernel_set(), SingleProcess().run_native)
    ways = logits_of(model), native_logits(decoder, 16), native_logits(decoder, 8)
    floats, *rounded = (judge.divergences(way).mean for way in ways)
    return [f"{name}, {bits} bits", f"{floats:.4f}", *(f"{each - floats:+.4f}" for each in rounded)]


if __name__ == "__main__":
    torch.set_num_threads(2)
    rows = [row("135M", 4), row("135M", 8), row("1.7B", 4), row("Granite", 4)]
    print_table(["KL", "With a float32 cache", "Added by 16 bits", "Added by 8 bits"], rows)
