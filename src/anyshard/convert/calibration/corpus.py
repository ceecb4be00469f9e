"""The ids to calibrate on: a user's text, or one that the model writes."""

import warnings
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from anyshard._progress import Progress
from anyshard.models.language_model import vocabulary_size, window_length

_WINDOW_TOKENS = 256
_PROMPT_TOKENS = 8
_CHARACTERS_PER_TOKEN = 16  # more than most texts have
_BATCH = 16  # sequences that are written at once, each with a cache


def ids_from_text(tokenizer: Any, config: Any, text: str, tokens: int) -> Tensor:
    """Windows from all over the text, with about this many tokens in all."""
    length = window_length(config, _WINDOW_TOKENS)
    ids = torch.tensor(_sampled_ids(tokenizer, text, -(-tokens // length), length), dtype=torch.int64)
    if len(ids) < length:
        raise ValueError(f"the text has {len(ids)} tokens, and calibrating needs at least {length}")
    if ids.max() >= vocabulary_size(config):
        raise ValueError(f"the text has the token {int(ids.max())}, which is outside the model's vocabulary")
    count = min(-(-tokens // length), len(ids) // length)
    if count * length < tokens // 2:
        warnings.warn(f"the text has only {len(ids)} tokens, and calibrating does better with {tokens}", stacklevel=1)
    starts = torch.linspace(0, len(ids) - length, count, dtype=torch.float64).long()
    windows = torch.stack([ids[start : start + length] for start in starts])
    if ids[0] == tokenizer.bos_token_id:  # such a model is lost without it
        windows[:, 0] = ids[0]
    return windows


def _sampled_ids(tokenizer: Any, text: str, count: int, length: int) -> list[int]:
    """Those of the whole text, or of a long one `length` from each of `count` places."""
    span = _CHARACTERS_PER_TOKEN * length
    while count * span < len(text):
        starts = torch.linspace(0, len(text) - span, count, dtype=torch.float64).long().tolist()
        pieces = [tokenizer(text[start : start + span], verbose=False)["input_ids"] for start in starts]
        if all(len(piece) > length for piece in pieces):
            return [token for piece in pieces for token in piece[:length]]
        span *= 2
    return tokenizer(text, verbose=False)["input_ids"]


def ids_from_model(model: Any, sample: Tensor, tokens: int, progress: Progress) -> Tensor:
    """Windows that continue pieces of the sample, so that they are as varied as it is."""
    length = window_length(model.config, _WINDOW_TOKENS)
    count, prompt = -(-tokens // length), min(_PROMPT_TOKENS, len(sample), length - 1)
    prompts = torch.stack(
        [sample[start : start + prompt] for start in torch.linspace(0, len(sample) - prompt, count).long()]
    )
    if sample[0] == getattr(model.config, "bos_token_id", None):
        prompts[:, 0] = sample[0]
    model.generation_config = GenerationConfig(  # its own penalties and end tokens are meant for answers
        do_sample=True, top_k=0, max_new_tokens=length - prompt, pad_token_id=0
    )
    streamer = _TokenCounter(progress, count * length)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        batches = prompts.split(_BATCH)
        return torch.cat(
            [model.generate(each, attention_mask=torch.ones_like(each), streamer=streamer) for each in batches]
        )


class _TokenCounter:
    """A streamer for `generate`, which reports progress."""

    def __init__(self, progress: Progress, whole: int) -> None:
        self._progress, self._done, self._whole = progress, 0, whole

    def put(self, tokens: Tensor) -> None:
        self._done += tokens.numel()
        self._progress("writing text", self._done, self._whole)

    def end(self) -> None:
        pass
