"""The KL divergence of a model from its float32 form, on the first 4,096 tokens of the prose in Python's help."""

import re
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoTokenizer


def sample_ids(model_name: str) -> torch.Tensor:
    paragraphs = dict.fromkeys(p for name in sorted(topics) for p in topics[name].split("\n\n"))
    text = "\n\n".join(" ".join(p.split()) for p in paragraphs if re.match(r"[A-Z][a-z ]", p) and len(p) > 200)
    return torch.tensor(AutoTokenizer.from_pretrained(model_name)(text[:40_000]).input_ids[:4096]).view(8, 512)


def divergence(model: Any, ids: torch.Tensor, expected: list[torch.Tensor]) -> float:
    found = (model(row[None]).logits[0].log_softmax(-1) for row in ids)
    return sum(float((b.exp() * (b - a)).sum()) for a, b in zip(found, expected)) / ids.numel()
