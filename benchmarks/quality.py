"""What each width costs in quality: KL divergence from fp32, on SmolLM2-135M-Instruct.

As with `--bits`, every linear layer is quantized, and with the output layer the embedding that is tied to it.
The text is the first 4,096 tokens of the prose in Python's own help topics.
"""

import copy
from typing import Any

import gguf
import torch
from transformers import AutoModelForCausalLM

import anyshard as ash
from benchmarks.divergence import divergence, sample_ids
from benchmarks.linear import WIDTHS, measure
from benchmarks.timing import print_table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def with_q4_0(model: Any) -> Any:
    kind = gguf.GGMLQuantizationType.Q4_0
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = torch.from_numpy(gguf.dequantize(gguf.quantize(layer.weight.numpy(), kind), kind))
    return model


@torch.no_grad()
def main() -> None:
    torch.set_num_threads(2)
    ids = sample_ids(MODEL)
    dense = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)
    expected = [dense(row[None]).logits[0].log_softmax(-1) for row in ids]

    def loss(bits: int, zero_point: bool) -> float:
        model = ash.quantize(copy.deepcopy(dense), bits, 32, zero_point)
        return divergence(model, ids, expected)

    losses = {zero_point: [loss(bits, zero_point) for bits in WIDTHS] for zero_point in (False, True)}
    peer, seconds = divergence(with_q4_0(copy.deepcopy(dense)), ids, expected), measure(4096, 4096, 1, with_peers=False)
    times = [seconds[str(bits)] * 1e3 for bits in WIDTHS]
    rows = [
        [bits, bits + 0.5, f"{a:.3g}", f"{b:.3g}", f"{t:.2f}"] for bits, a, b, t in zip(WIDTHS, *losses.values(), times)
    ]
    print_table(
        ["Bits", "Bits stored", "KL", "KL with zero points (0.5 bit more)", "ms for one row"],
        [*rows, ["Q4_0", 4.5, f"{peer:.3g}", "", ""]],
    )


if __name__ == "__main__":
    main()
