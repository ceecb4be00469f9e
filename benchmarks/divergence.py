"""A model's KL divergence from transformers' float32 logits, on the text that `anyshard eval` uses."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import anyshard as ash
from anyshard.quality.evaluation import Scores, default_texts, windows

WINDOW = 512
TOKENS = 2048  # of prose, and as many of code, unless a benchmark asks for more
LONG_TOKENS = 8192  # with which a ratio's standard error is about 2%


@dataclass
class Divergences:
    """Each window's mean, for prose and for code."""

    whole: dict[str, list[float]]
    after_first: dict[str, list[float]]  # without what the window's first token predicts

    def windows(self, is_whole: bool = True) -> torch.Tensor:
        return torch.tensor([*chain(*(self.whole if is_whole else self.after_first).values())])

    @property
    def mean(self) -> float:
        return float(self.windows().mean())

    def over(self, other: "Divergences", is_whole: bool = True) -> str:
        """The ratio of the means, and its standard error from one text to another."""
        own, others = self.windows(is_whole), other.windows(is_whole)
        ratio = own.mean() / others.mean()
        error = (own - ratio * others).std() / len(own) ** 0.5 / others.mean()
        return f"{ratio:.3f} ± {error:.3f}"


class Judge:
    def __init__(self, model_name: str, tokens: int = TOKENS) -> None:
        self.model_name, self.tokens = model_name, tokens
        # It keeps what does not depend on anyshard: the float logits, and the peer's files and scores.
        self.folder = Path("build/quality", model_name.rpartition("/")[2], str(tokens))
        self.folder.mkdir(parents=True, exist_ok=True)
        tokenizer, path = AutoTokenizer.from_pretrained(model_name), self.folder / "logits.safetensors"
        self._ids = {kind: windows(tokenizer, text, tokens, WINDOW) for kind, text in default_texts().items()}
        if not path.exists():
            logits = logits_of(AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32))
            ash.save({kind: [logits(ids) for ids in each] for kind, each in self._ids.items()}, path)
        self._expected = ash.load(path)

    def divergences(self, logits: Callable[[torch.Tensor], torch.Tensor]) -> Divergences:
        found = Divergences({kind: [] for kind in self._ids}, {kind: [] for kind in self._ids})
        for kind, each in self._ids.items():
            for ids, expected in zip(each, self._expected[kind], strict=True):
                own, scores = logits(ids), Scores()
                scores.add(ids[1:], own[1:], expected[1:])
                found.after_first[kind].append(scores.kl)
                scores.add(ids[:2], own[:2], expected[:2])
                found.whole[kind].append(scores.kl)
        return found


def logits_of(model: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    return torch.no_grad()(lambda ids: model(ids[None], use_cache=False).logits[0])
