"""What the cost model expects of a 70B model on 2 to 16 hosts. Nothing here is measured."""

import torch
from transformers import LlamaConfig

from anyshard.engine.settings import DEFAULT_CACHE_BYTES
from anyshard.models.describing import native_spec
from anyshard.models.matrices import matrices_to_quantize, requested_formats
from anyshard.models.skeleton import build_skeleton
from anyshard.planning.choosing import Planner, SplitRequest
from anyshard.planning.hardware import Hardware, Host, Link, RankSpeed
from anyshard.planning.search import best_of
from anyshard.planning.sizes import SpecSizes
from anyshard.spec.widths import Widths
from benchmarks.timing import print_table

CONFIG = LlamaConfig(
    hidden_size=8192,
    intermediate_size=28672,
    num_hidden_layers=80,
    num_attention_heads=64,
    num_key_value_heads=8,
    vocab_size=128256,
)
DESKTOP = Host("", [RankSpeed(read=50e9, compute=1000e9)], memory=60 * 10**9, link=Link())
LINKS = {"1 Gbit/s": Link(100e-6, 1e9 / 8), "10 Gbit/s": Link(30e-6, 10e9 / 8)}


def row(planner: Planner, hosts: int, link: Link) -> list[str]:
    choices = planner.choices(Hardware([DESKTOP, *[DESKTOP._replace(link=link)] * (hosts - 1)]))
    best = best_of(list(choices.values()))
    cells = [" / ".join(f"{speed:.1f}" for speed in choice.speeds) for choice in choices.values()]
    return [f"**{cell}**" if choice is best else cell for cell, choice in zip(cells, choices.values())]


if __name__ == "__main__":
    skeleton = build_skeleton(CONFIG, torch.float32)
    sizes = SpecSizes(native_spec(skeleton, requested_formats(Widths(4), skeleton, matrices_to_quantize(skeleton))))
    rows = []
    for count in (1, 2, 4, 8, 16):
        planner = Planner(sizes, SplitRequest("auto", [1] * count, DEFAULT_CACHE_BYTES, 16))
        for name, link in LINKS.items() if count > 1 else [("", Link())]:
            rows.append([count, name, *row(planner, count, link), *[""] * (count == 1)])
    print_table(["Hosts", "Link", "By tensors, unmeasured", "By layers, unmeasured"], rows)
