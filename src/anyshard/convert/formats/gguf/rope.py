"""Turns a GGUF file's rotary settings into transformers' `rope_parameters`."""

from typing import Any

from anyshard.convert.formats.gguf.metadata import Settings

_DIVISORS, _SHORT_DIVISORS, _LONG_DIVISORS = (
    "rope_freqs.weight",
    "rope_factors_short.weight",
    "rope_factors_long.weight",
)
ROPE_TENSORS = (_DIVISORS, _SHORT_DIVISORS, _LONG_DIVISORS)


def rope_parameters(settings: Settings, rotated_dims: int) -> dict[str, Any]:
    context = settings.count("context_length")
    trained = settings.count("rope.scaling.original_context_length", context)
    kind = settings.get("rope.scaling.type", "linear")
    factor = settings.get("rope.scaling.factor", settings.get("rope.scale_linear", 1.0)) or 1.0
    # llama.cpp ignores this too. Its converter puts either transformers' `attention_factor` there, or vLLM's
    # `attn_factor`, which means something else.
    settings.get("rope.scaling.yarn_attn_factor", None)
    plain = {"rope_type": "default", "rope_theta": settings.positive("rope.freq_base", 10000.0)}
    if factor != 1 and any(map(settings.has_tensor, ROPE_TENSORS)):
        raise ValueError(f"it scales its rope by {factor} and by a tensor too, which anyshard cannot do")
    if settings.has_tensor(_LONG_DIVISORS):
        short, long = (settings.vector(name, rotated_dims // 2) for name in (_SHORT_DIVISORS, _LONG_DIVISORS))
        return plain | _divided(short, long, trained, context, settings.positive("rope.scaling.attn_factor", 1.0))
    settings.require("rope.scaling.attn_factor", 1.0)
    if settings.has_tensor(_DIVISORS):  # all that a file keeps of Llama 3's formula
        divisors = settings.vector(_DIVISORS, rotated_dims // 2)
        return plain | _divided(divisors, divisors, context, context, 1.0)
    if kind == "none" or (kind == "linear" and factor == 1):
        return plain
    if kind == "linear":
        return plain | {"rope_type": "linear", "factor": factor}
    if kind != "yarn":
        raise ValueError(f"its rope scaling is {kind!r}, which anyshard cannot read")
    optional = {
        "beta_fast": settings.get("rope.scaling.yarn_beta_fast", None),
        "beta_slow": settings.get("rope.scaling.yarn_beta_slow", None),
        "truncate": settings.get("rope.scaling.yarn_truncate", None),
    }
    yarn = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": trained}
    return plain | yarn | {name: value for name, value in optional.items() if value is not None}


def _divided(
    short: list[float], long: list[float], trained: int, context: int, attention_factor: float
) -> dict[str, Any]:
    """Each frequency has a divisor, and another one for sequences that are longer than `trained`."""
    return {
        "rope_type": "longrope",
        "short_factor": short,
        "long_factor": long,
        "original_max_position_embeddings": trained,
        "factor": context / trained,
        "attention_factor": attention_factor,
    }
