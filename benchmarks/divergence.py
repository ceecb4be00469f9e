"""A model's KL divergence from transformers' float32 logits, on the text that `anyshard eval` uses."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import anyshard as ash
from anyshard.quality.evaluation import Scores, default_texts, windows

WINDOW = 512
TOKENS = 2048  # of prose, and as many of code


def work_folder(model_name: str) -> Path:
    """Keeps what does not depend on anyshard: the float logits, and the peer's files and scores."""
    folder = Path("build/quality", model_name.rpartition("/")[2])
    folder.mkdir(parents=True, exist_ok=True)
    return folder


class Judge:
    def __init__(self, model_name: str) -> None:
        tokenizer, path = AutoTokenizer.from_pretrained(model_name), work_folder(model_name) / "logits.safetensors"
        self._ids = {kind: windows(tokenizer, text, TOKENS, WINDOW) for kind, text in default_texts().items()}
        if not path.exists():
            logits = logits_of(AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32))
            ash.save({kind: [logits(ids) for ids in each] for kind, each in self._ids.items()}, path)
        self._expected = ash.load(path)

    def divergences(self, logits: Callable[[torch.Tensor], torch.Tensor]) -> dict[str, float]:
        """For prose and for code."""
        scores = {kind: Scores() for kind in self._ids}
        for kind, each in scores.items():
            for ids, expected in zip(self._ids[kind], self._expected[kind], strict=True):
                each.add(ids, logits(ids), expected)
        return {kind: each.kl for kind, each in scores.items()}


def logits_of(model: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    return torch.no_grad()(lambda ids: model(ids[None], use_cache=False).logits[0])
