"""Runs any causal model a few tokens at a time, with whatever cache and inputs its own `generate` would use."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

_LAST_TOKEN_ALONE = "this model gives the logits of a prompt's last token alone"


def can_prefill_in_chunks(model: Any) -> bool:
    """Whether a prompt gives the same logits in pieces: it takes plain causal attention, and a cache of its keys."""
    config = model.config.get_text_config(decoder=True)
    is_plain = model._supports_attention_backend and model.generation_config.use_cache
    is_causal = getattr(config, "is_causal", True) and not getattr(config, "use_bidirectional_attention", False)
    has_fixed_rope = not any(kind in str(getattr(config, "rope_parameters", "")) for kind in ("dynamic", "longrope"))
    if not (is_plain and is_causal and has_fixed_rope):
        return False
    return all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in DynamicCache(config=config).layers)


class Continuation:
    """One sequence, and the logits of its latest tokens."""

    def __init__(self, model: Any, prompt: list[int], outputs: int) -> None:
        """`outputs` is how many of the prompt's last tokens give logits."""
        self._model, self._ids = model, torch.tensor([prompt], device="cpu")
        # `generate` prepares the cache and the other arguments, and hands them to this in place of its own loop.
        with _plain_generation_config(model):
            config, self._arguments = type(model).generate(
                model, self._ids, attention_mask=torch.ones_like(self._ids), custom_generate=_prepared_arguments
            )
        with _keeping_logits(model, outputs, len(prompt)):
            self._take(model._prefill(self._ids, config, self._arguments), outputs)

    def extend(self, tokens: list[int], outputs: int) -> None:
        """More than one token needs a model that `can_prefill_in_chunks`."""
        self._ids = torch.cat([self._ids, self._ids.new_tensor([tokens])], dim=1)
        self._arguments = self._model._update_model_kwargs_for_generation(
            self._result, self._arguments, num_new_tokens=len(tokens)
        )
        new_tokens = len(tokens) if self._arguments["use_cache"] else None
        inputs = self._model.prepare_inputs_for_generation(
            self._ids, next_sequence_length=new_tokens, **self._arguments
        )
        with _keeping_logits(self._model, outputs, len(tokens)):
            self._take(self._model(**inputs, return_dict=True), outputs)

    def take_logits(self) -> Tensor:
        """Hands them over, as those of a whole prompt are large."""
        logits = self._logits
        del self._logits
        return logits

    def _take(self, result: Any, outputs: int) -> None:
        logits, result.logits = result.logits[0], result.logits[:, :0].clone()
        self._result = result
        self._logits: Tensor = logits[max(0, len(logits) - outputs) :].to(torch.float32, copy=True)
        if len(self._logits) != outputs:
            raise RuntimeError(_LAST_TOKEN_ALONE)


def _keeping_logits(model: Any, count: int, prompt_tokens: int) -> AbstractContextManager[object]:
    """Changes the call itself, as some families put their config's number in place of the one that they are given."""

    def change(module: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        # Such a model predicts at a placeholder that it appends, so its other logits are not those of next tokens.
        if (ids := kwargs.get("input_ids")) is not None and ids.shape[1] > prompt_tokens:
            raise RuntimeError(_LAST_TOKEN_ALONE)
        return args, (kwargs | {"logits_to_keep": count} if "logits_to_keep" in kwargs else kwargs)

    return model.register_forward_pre_hook(change, with_kwargs=True) if count > 1 else nullcontext()


@contextmanager
def _plain_generation_config(model: Any) -> Iterator[None]:
    """The model's own could ask for beams, a static cache, or stop strings that need a tokenizer."""
    own = model.generation_config
    model.generation_config = GenerationConfig(max_new_tokens=1, use_cache=own.use_cache, pad_token_id=own.pad_token_id)
    try:
        yield
    finally:
        model.generation_config = own


def _prepared_arguments(
    model: Any,
    input_ids: Tensor,
    logits_processor: object,
    stopping_criteria: object,
    generation_config: GenerationConfig,
    **arguments: Any,
) -> tuple[GenerationConfig, dict[str, Any]]:
    return generation_config, arguments
