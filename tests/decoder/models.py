"""A tiny model of each family that the native decoder covers, with every option that changes what it computes."""

from unittest import mock

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from anyshard.hf.fast_path import forward as decoding

_MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2}
_GRANITE = {"logits_scaling": 2.0, "embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.2}
_LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0, 1.5], "long_factor": [3.0, 5.0]}

# By name, a model type and its options.
VARIANTS = {
    "llama": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama-yarn": ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e3}}),
    "mistral": ("mistral", {"sliding_window": 70}),
    "qwen2": ("qwen2", _MIXED | {"use_sliding_window": True}),
    "qwen3": ("qwen3", {"tie_word_embeddings": True}),
    "gemma2": ("gemma2", _MIXED | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", _MIXED | {"query_pre_attn_scalar": 8, "final_logit_softcapping": 2.0}),
    "phi3": ("phi3", {"sliding_window": 9}),
    "phi3-longrope": (
        "phi3",
        {"original_max_position_embeddings": 30, "rope_parameters": _LONG_ROPE | {"partial_rotary_factor": 0.5}},
    ),
    "gpt2": ("gpt2", {"n_inner": 100, "scale_attn_by_inverse_layer_idx": True}),
    "smollm3": ("smollm3", _MIXED | {"use_sliding_window": True, "no_rope_layers": [1, 0]}),
    "granite": ("granite", _GRANITE),
    "granitemoe": ("granitemoe", _GRANITE | _EXPERTS | {"attention_bias": True}),
    "mixtral": ("mixtral", _EXPERTS | {"sliding_window": 9}),
    "qwen3_moe": ("qwen3_moe", _EXPERTS | {"moe_intermediate_size": 50, "norm_topk_prob": False}),
    "qwen3_moe-dense": (
        "qwen3_moe",
        _EXPERTS | {"moe_intermediate_size": 50, "norm_topk_prob": True, "mlp_only_layers": [0]},
    ),
    "gpt_oss": ("gpt_oss", _MIXED | _EXPERTS | {"swiglu_limit": 0.8}),
}


def save_variant(name, path, **changes):
    model_type, options = VARIANTS[name]
    sizes = {"vocab_size": 101, "hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 6}
    if model_type != "gpt2":
        sizes |= {"num_key_value_heads": 2, "intermediate_size": 100, "head_dim": 8}
    tokens = {"pad_token_id": 60, "bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 700}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | tokens | options | changes))
    for parameter in model.parameters():  # biases and norms start as constants, which would hide a wrong cut
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(path)
    return path


def random_ids(*shape, seed=0):
    return torch.randint(3, 101, shape, generator=torch.Generator().manual_seed(seed))


def ordinary():
    """Within it, quantized models run through transformers' own forward."""
    return mock.patch.object(decoding._FastForward, "_agreed_call", lambda *args: None)
