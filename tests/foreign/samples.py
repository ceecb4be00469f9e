"""What the tiny GGUF files hold, and what they were run on."""

import torch

from tests.paths import DATA

GGUF_DATA = DATA / "gguf"
FOLDERS = DATA / "foreign"
VOCABULARY = 320
IDS = (torch.arange(40) * 37 % 96)[None]
TEXTS = (
    "The 1234 cats' isn't\n\n  here,\ttoo  ",
    " na\N{LATIN SMALL LETTER I WITH DIAERESIS}ve \N{ROCKET}",
    "<|im_start|>the\n<|im_end|> and<\N{FULLWIDTH VERTICAL LINE}pad>",
)

_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 3.0, 5.0]}
_EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
_GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 8}
_GRANITE = {"attention_multiplier": 0.2, "embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0}
_TWO_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
# The model type of each file, and what its config has of its own.
ARCHITECTURES = {
    "llama": ("llama", {"num_hidden_layers": 2, "tie_word_embeddings": False, "attention_bias": True}),
    "llama3": ("llama", {"rope_parameters": _LLAMA3 | {"original_max_position_embeddings": 32}}),
    "mistral": ("mistral", {"head_dim": 16, "sliding_window": None}),
    "mixtral": ("mixtral", _EXPERTS),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "qwen2": ("qwen2", {"rope_parameters": _YARN}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "qwen3_moe": ("qwen3_moe", _EXPERTS | {"moe_intermediate_size": 64, "head_dim": 16, "norm_topk_prob": True}),
    "gemma": ("gemma", {"head_dim": 16}),
    "gemma2": ("gemma2", _GEMMA | {"num_hidden_layers": 2, "attn_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", _GEMMA | {"num_hidden_layers": 6, "rope_parameters": _TWO_ROPES}),
    "phi3": (
        "phi3",
        {"rope_parameters": _LONGROPE | {"partial_rotary_factor": 0.75}, "original_max_position_embeddings": 32},
    ),
    "granite": ("granite", _GRANITE),
    "granitemoe": ("granitemoe", _GRANITE | _EXPERTS),
    "gpt_oss": (
        "gpt_oss",
        _EXPERTS | {"num_hidden_layers": 2, "head_dim": 16, "sliding_window": 8, "tie_word_embeddings": False},
    ),
}
