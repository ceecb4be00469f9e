"""Measures how well a language model predicts a text, and how far it is from another."""

import argparse
import inspect
import math
import re
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor

_ROWS_AT_A_TIME = 64  # of logits, which are as wide as the vocabulary
_CHARACTERS_FOR_A_TOKEN = 32  # ample, and it spares tokenizing all of a long text


def default_texts() -> dict[str, str]:
    """Prose and code that come with Python, and that quantizing never sees. They differ a little between releases."""
    paragraphs = dict.fromkeys(each for name in sorted(topics) for each in topics[name].split("\n\n"))
    prose = [" ".join(each.split()) for each in paragraphs if re.match(r"[A-Z][a-z ]", each) and len(each) > 200]
    return {"prose": "\n\n".join(prose), "code": inspect.getsource(argparse).partition("class HelpFormatter")[2]}


def windows(tokenizer: Any, text: str, tokens: int, length: int) -> list[Tensor]:
    """The text's first `tokens` ids, in pieces of `length`. Each starts as the tokenizer starts a text."""
    start = tokenizer("a")["input_ids"][:1]
    start = start if start == [tokenizer.bos_token_id] else []
    ids = tokenizer(text[: tokens * _CHARACTERS_FOR_A_TOKEN], add_special_tokens=False, verbose=False)["input_ids"]
    step, ids = length - len(start), ids[: tokens - len(start) * math.ceil(tokens / length)]
    pieces = [torch.tensor(start + ids[first : first + step]) for first in range(0, len(ids), step)]
    return [piece for piece in pieces if len(piece) > 1]


@dataclass
class Scores:
    """Sums over the tokens that a model has predicted."""

    tokens: int = 0
    surprisal: float = 0.0
    divergence: float = 0.0
    agreements: int = 0

    def add(self, ids: Tensor, logits: Tensor, reference_logits: Tensor | None = None) -> None:
        """Takes one window's ids, and logits of shape (tokens, vocabulary). The last row has no next token."""
        for first in range(0, len(ids) - 1, _ROWS_AT_A_TIME):
            rows = slice(first, min(first + _ROWS_AT_A_TIME, len(ids) - 1))
            found = logits[rows].float().log_softmax(-1)
            self.tokens += len(found)
            self.surprisal -= float(found.gather(1, ids[1:][rows, None]).sum())
            if reference_logits is not None:
                expected = reference_logits[rows].float().log_softmax(-1)
                chances = expected.exp()
                self.divergence += float((chances * (expected - found)).where(chances != 0, 0).sum())
                self.agreements += int((found.argmax(-1) == expected.argmax(-1)).sum())

    @property
    def perplexity(self) -> float:
        return float(torch.tensor(self.surprisal / self.tokens, dtype=torch.float64).exp())

    @property
    def kl(self) -> float:
        """The mean KL divergence from the reference, in nats a token."""
        return self.divergence / self.tokens

    @property
    def agreement(self) -> float:
        """The share of tokens at which both models find the same one likeliest."""
        return self.agreements / self.tokens
