"""Of a language model: whether it continues text, how much of it, and where an answer ends."""

import sys
from typing import Any

_LENGTH_NAMES = ("max_position_embeddings", "max_seq_len", "max_target_positions")  # MPT and Whisper have their own
# Their factor stretches the positions that the model was trained on. Other kinds count it in the config already.
_STRETCHING_ROPES = ("yarn", "linear", "dynamic")


def require_causal(config: Any, name: str) -> None:
    """transformers can build a causal model from the config of BERT or Whisper, but their weights are not one's."""
    from transformers import MODEL_FOR_MASKED_LM_MAPPING

    is_decoder = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    if config.is_encoder_decoder or (type(config) in MODEL_FOR_MASKED_LM_MAPPING and not is_decoder):
        raise ValueError(f"{name} is a {config.model_type} model, not a causal language model")


def context_length(config: Any) -> int:
    """How many tokens a prompt and its answer may have together."""
    text_config = config.get_text_config(decoder=True)
    length = next((getattr(text_config, name) for name in _LENGTH_NAMES if hasattr(text_config, name)), None)
    if not length or length < 0:
        return sys.maxsize
    rope = getattr(text_config, "rope_parameters", None) or {}
    if rope.get("rope_type") not in _STRETCHING_ROPES:
        return length
    trained = rope.get("original_max_position_embeddings") or length
    return max(length, int(trained * (rope.get("factor") or 1)))


def window_length(config: Any, wanted: int) -> int:
    """How many tokens to calibrate on at a time. Some models cannot use all the positions that their config counts."""
    return max(2, min(wanted, context_length(config) // 2))


def vocabulary_size(config: Any) -> int:
    return config.get_text_config(decoder=True).vocab_size


def end_tokens(model: Any, tokenizer: Any) -> list[int] | None:
    """Those that the generation config names, and the tokenizer's own."""
    named = model.generation_config.eos_token_id
    tokens = {*(named if isinstance(named, list) else [named]), tokenizer.eos_token_id}
    return sorted(token for token in tokens if token is not None) or None


class MidTextDecoder:
    """Decodes tokens as they read after other text. A SentencePiece tokenizer drops the space that starts a text."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._earlier = tokenizer.encode("a", add_special_tokens=False)

    def decode(self, tokens: list[int], **options: Any) -> str:
        earlier_text = self._tokenizer.decode(self._earlier, **options)
        return self._tokenizer.decode([*self._earlier, *tokens], **options).removeprefix(earlier_text)
