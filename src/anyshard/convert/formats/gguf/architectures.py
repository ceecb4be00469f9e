"""The architectures that can be read from GGUF files, and the transformers config of each."""

from collections.abc import Callable
from typing import Any, NamedTuple

from anyshard.convert.formats.gguf.metadata import Settings
from anyshard.convert.formats.gguf.rope import rope_parameters
from anyshard.convert.formats.json_files import MAX_LAYERS

Config = dict[str, Any]


class Architecture(NamedTuple):
    model_type: str
    adapt: Callable[[Settings, Config], Config]  # gives what it changes in the config that all share
    # Whether llama.cpp rotates neighbouring features of queries and keys, where transformers rotates halves.
    rotates_neighbours: bool = False
    norm_offset: float = 0.0  # which llama.cpp's converter has added to the norms' weights


def config_of(architecture: Architecture, settings: Settings) -> Config:
    hidden, heads = settings.count("embedding_length"), settings.count("attention.head_count")
    head_dim = settings.count("attention.key_length", hidden // heads)
    rotated_dims = settings.count("rope.dimension_count", head_dim)
    if architecture.model_type != "phi3":
        settings.require("rope.dimension_count", head_dim)
    settings.require("attention.value_length", head_dim)
    settings.require("attention.causal", True)
    if (layers := settings.count("block_count")) > MAX_LAYERS:
        raise ValueError(f"it claims {layers:,} layers, and the limit is {MAX_LAYERS:,}")
    config = {
        "model_type": architecture.model_type,
        "vocab_size": settings.vocabulary_size(),
        "max_position_embeddings": settings.count("context_length"),
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": settings.count("feed_forward_length"),
        "num_attention_heads": heads,
        "num_key_value_heads": settings.count("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "rms_norm_eps": settings.positive("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope_parameters(settings, rotated_dims),
        "tie_word_embeddings": not settings.has_tensor("output.weight"),
    }
    return config | architecture.adapt(settings, config)


def _nothing_more(settings: Settings, config: Config) -> Config:
    return {}


def _biases(settings: Settings) -> Config:
    return {
        "attention_bias": settings.has_tensor("blk.0.attn_q.bias") or settings.has_tensor("blk.0.attn_qkv.bias"),
        "mlp_bias": settings.has_tensor("blk.0.ffn_up.bias"),
    }


def _experts(settings: Settings) -> Config:
    count, chosen = settings.count("expert_count"), settings.count("expert_used_count")
    if chosen > count:
        raise ValueError(f"it uses {chosen} of {count} experts")
    return {"num_local_experts": count, "num_experts_per_tok": chosen}


def _llama(settings: Settings, config: Config) -> Config:
    """Mistral's models are stored as this architecture too."""
    if settings.get("expert_count", 0):
        return {"model_type": "mixtral"} | _experts(settings)
    settings.require("expert_used_count", 0)
    return _biases(settings)


def _smollm3(settings: Settings, config: Config) -> Config:
    usual = [index % 4 != 3 for index in range(config["num_hidden_layers"])]
    return {"no_rope_layers": [int(each) for each in settings.get("attention.rope_pattern", usual)]}


def _qwen3_moe(settings: Settings, config: Config) -> Config:
    experts = _experts(settings)
    shared_out = config["intermediate_size"] // experts["num_experts_per_tok"]
    width = settings.count("expert_feed_forward_length", shared_out)
    return experts | {"moe_intermediate_size": width, "norm_topk_prob": True}


def _layer_types(settings: Settings, config: Config, period: int) -> list[str]:
    """The last layer of each period sees everything, unless the file lists the layers that slide."""
    slides = settings.get("attention.sliding_window_pattern", period)
    if not isinstance(slides, list):
        slides = [slides == 0 or index % slides < slides - 1 for index in range(config["num_hidden_layers"])]
    return ["sliding_attention" if each else "full_attention" for each in slides]


def _gemma_scalar(config: Config, layers_of_27b: int) -> Config:
    """No file states it. As in llama.cpp, the one model that differs is known by its depth."""
    is_27b = config["num_hidden_layers"] == layers_of_27b
    return {
        "query_pre_attn_scalar": config["hidden_size"] // config["num_attention_heads"]
        if is_27b
        else config["head_dim"]
    }


def _gemma2(settings: Settings, config: Config) -> Config:
    return _gemma_scalar(config, layers_of_27b=46) | {
        "sliding_window": settings.count("attention.sliding_window", 4096),
        "layer_types": _layer_types(settings, config, period=2),
        "attn_logit_softcapping": settings.positive("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": settings.positive("final_logit_softcapping", 30.0),
    }


def _gemma3(settings: Settings, config: Config) -> Config:
    settings.positive("rope.freq_base")  # Ollama's own files lack it, and the default is not Gemma 3's
    window = settings.get("attention.sliding_window", 0)
    local_rope = {"rope_type": "default", "rope_theta": settings.positive("rope.freq_base_swa", 10000.0)}
    return _gemma_scalar(config, layers_of_27b=62) | {
        "sliding_window": window or config["max_position_embeddings"],
        "layer_types": _layer_types(settings, config, period=6 if window else 1),
        "rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": local_rope},
        "final_logit_softcapping": settings.get("final_logit_softcapping", None) or None,
    }


def _phi3(settings: Settings, config: Config) -> Config:
    share = settings.count("rope.dimension_count", config["head_dim"]) / config["head_dim"]
    trained = settings.count("rope.scaling.original_context_length", config["max_position_embeddings"])
    return {
        "sliding_window": settings.get("attention.sliding_window", 0) or None,
        "original_max_position_embeddings": trained,
        "rope_parameters": config["rope_parameters"] | {"partial_rotary_factor": share},
    }


def _granite(settings: Settings, config: Config) -> Config:
    settings.require("rope.scaling.finetuned", True)  # which turns its rotary embedding on
    return _biases(settings) | {
        "attention_multiplier": settings.get("attention.scale", 0.0) or config["head_dim"] ** -0.5,
        "embedding_multiplier": settings.get("embedding_scale", 0.0) or 1.0,
        "residual_multiplier": settings.get("residual_scale", 0.0) or 1.0,
        "logits_scaling": settings.positive("logit_scale"),
    }


def _granite_moe(settings: Settings, config: Config) -> Config:
    return _granite(settings, config) | _experts(settings)


def _gpt_oss(settings: Settings, config: Config) -> Config:
    return _experts(settings) | {
        "intermediate_size": settings.count("expert_feed_forward_length"),
        "sliding_window": settings.count("attention.sliding_window"),
        "layer_types": _layer_types(settings, config, period=2),
        "rope_parameters": {"truncate": False} | config["rope_parameters"],
    }


ARCHITECTURES = {
    "gemma": Architecture("gemma", _nothing_more, norm_offset=1.0),
    "gemma2": Architecture("gemma2", _gemma2, norm_offset=1.0),
    "gemma3": Architecture("gemma3_text", _gemma3, norm_offset=1.0),
    "gpt-oss": Architecture("gpt_oss", _gpt_oss),
    "granite": Architecture("granite", _granite, rotates_neighbours=True),
    "granitemoe": Architecture("granitemoe", _granite_moe, rotates_neighbours=True),
    "llama": Architecture("llama", _llama, rotates_neighbours=True),
    "phi3": Architecture("phi3", _phi3),
    "qwen2": Architecture("qwen2", _nothing_more),
    "qwen3": Architecture("qwen3", _nothing_more),
    "qwen3moe": Architecture("qwen3_moe", _qwen3_moe),
    "smollm3": Architecture("smollm3", _smollm3, rotates_neighbours=True),
}
