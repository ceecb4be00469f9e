"""A random model of Llama 3 8B's shape on a GPU, at 4 bits and in bfloat16, through transformers' own code."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, StaticCache

import anyshard as ash
from benchmarks.gpu_layer import as_graph, to_its_end
from benchmarks.timing import interleaved, print_table

SIZES = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
LAYERS, PROMPT, STEPS = 32, 128, 16


def random_model(bits: int | None) -> Any:
    """Its layers are copies of one, which alone has to be quantized."""
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**SIZES, num_hidden_layers=1), dtype=torch.bfloat16).eval()
    if bits:
        ash.quantize(model, bits, method="trellis", layer_bits={"lm_head": bits + 2})
    for index in range(1, LAYERS):
        model.model.layers.append(copy.deepcopy(model.model.layers[0]))
        model.model.layers[index].self_attn.layer_idx = index
    model.config.num_hidden_layers = LAYERS
    return model


def random_ids(requests: int, tokens: int) -> torch.Tensor:
    return torch.randint(SIZES["vocab_size"], (requests, tokens), device="cuda")


def prefill(model: Any, tokens: int) -> Callable[[], object]:
    ids = random_ids(1, tokens)
    return lambda: model(ids, logits_to_keep=1)


def generate(model: Any, requests: int) -> Callable[[], object]:
    ids = random_ids(requests, 1)
    options = {"max_new_tokens": STEPS, "min_new_tokens": STEPS, "do_sample": False, "pad_token_id": 0}
    return lambda: model.generate(ids, attention_mask=torch.ones_like(ids), **options)


def step_in_a_graph(model: Any, requests: int) -> Callable[[], object]:
    cache, ids = StaticCache(model.config, max_cache_len=2 * PROMPT), random_ids(requests, 1)
    model(random_ids(requests, PROMPT), past_key_values=cache, logits_to_keep=1)
    inputs = {"position_ids": torch.full_like(ids, PROMPT), "past_key_values": cache}
    inputs["attention_mask"] = (torch.arange(2 * PROMPT, device="cuda") <= PROMPT).expand(requests, 1, 1, -1)
    replay = as_graph(lambda: model(ids, **inputs))
    return lambda: (replay(), ids, inputs)  # which the graph reads


@torch.no_grad()
def main() -> None:
    models, table = {"ours": random_model(4), "bf16": random_model(None)}, []
    cases = [(f"Prefill of {tokens}", prefill, tokens, tokens) for tokens in (512, 4096)]
    cases += [(f"`generate`, batch of {count}", generate, count, count * STEPS) for count in (1, 16)]
    cases += [(f"A step in a CUDA graph, batch of {count}", step_in_a_graph, count, count) for count in (1, 16)]
    for title, make, size, tokens in cases:
        seconds = interleaved({name: to_its_end(make(model, size)) for name, model in models.items()}, 3)
        rates = [tokens / each for each in seconds.values()]
        table.append([title, *(f"{rate:.0f}" for rate in rates), f"{rates[0] / rates[1]:.2f}"])
    sizes = [sum(each.nbytes for each in (*model.parameters(), *model.buffers())) / 1e9 for model in models.values()]
    print_table(["Tokens per second", f"4 bits, {sizes[0]:.1f} GB", f"bfloat16, {sizes[1]:.1f} GB", "Ratio"], table)


if __name__ == "__main__":
    main()
