"""Of a language model: whether it continues text, how much of it, and where an answer ends."""

import sys
from typing import Any

from anyshard.layout.heads import HeadSizes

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


def cached_bytes_per_token(model: Any) -> int:
    """An estimate for a model's own cache, as if every layer kept keys and values for every token."""
    config = model.config.get_text_config(decoder=True)
    if getattr(config, "is_heterogeneous", False):
        features = sum(map(_cached_features, config.per_layer_config))
    else:
        features = _size(config, "num_hidden_layers", 1) * _cached_features(config)
    return features * model.dtype.itemsize


def head_sizes(config: Any) -> HeadSizes:
    """Those of the first layer. A model with no attention counts as having one head."""
    config = config.get_text_config(decoder=True)
    return _head_sizes(config.per_layer_config[0] if getattr(config, "is_heterogeneous", False) else config)


def _head_sizes(config: Any) -> HeadSizes:
    heads = _size(config, "num_attention_heads", 1)
    head_dim = _size(config, "head_dim", max(1, _size(config, "hidden_size", 1) // heads))
    return HeadSizes(heads, _size(config, "num_key_value_heads", heads), head_dim)


def _cached_features(config: Any) -> int:
    _, kv_heads, head_dim = _head_sizes(config)
    return 2 * kv_heads * head_dim


def _size(config: Any, name: str, default: int) -> int:
    value = getattr(config, name, None)
    return value if isinstance(value, int) and value > 0 else default
