"""A tiny config for each causal family in transformers, with sizes that divide badly."""

import copy
import dataclasses

from transformers import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

MODEL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
NOT_COMPARED = {
    "gemma3n": "transformers needs timm to build its vision tower. `gemma3n_text` is its text model.",
    "gemma4_assistant": "It runs only on the states of another model.",
    "gemma4_unified_assistant": "It runs only on the states of another model.",
    "musicgen": "`AutoModelForCausalLM` cannot build it.",
    "musicgen_melody": "`AutoModelForCausalLM` cannot build it.",
}
VOCABULARY, LAYERS, HEADS, KV_HEADS, HEAD_DIM = 101, 4, 10, 2, 8
HIDDEN = HEADS * HEAD_DIM

# Each value goes to those of its names that a config has.
_SIZES = [
    (VOCABULARY, "vocab_size vocab_size_per_layer_input unpadded_vocab_size audio_vocab_size"),
    (LAYERS, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_blocks"),
    (LAYERS, "num_decoder_layers num_encoder_layers"),
    (HIDDEN, "hidden_size d_model n_embd emb_dim embedding_dim word_embed_proj_dim lru_width ple_embed_dim"),
    (HEADS, "num_attention_heads n_head n_heads num_heads attention_heads swa_num_attention_heads"),
    (HEADS, "decoder_attention_heads encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads"),
    (KV_HEADS, "num_key_value_heads swa_num_key_value_heads"),
    (HEAD_DIM, "head_dim d_head dim_head kv_channels swa_head_dim attention_head_size"),
    (100, "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size n_inner d_inner dff dim_ff"),
    (100, "dense_intermediate_size first_dense_intermediate_size intermediate_size_mlp mlp_only_intermediate_size"),
    (100, "feed_forward_size"),
    (44, "moe_intermediate_size expert_ffn_hidden_size"),
    (72, "shared_expert_intermediate_size shared_experts_intermediate_size shared_intermediate_size"),
    (72, "moe_shared_expert_intermediate_size"),
    (6, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts zero_expert_num"),
    (1, "n_group topk_group num_expert_group n_shared_experts first_k_dense_replace"),
    (24, "kv_lora_rank q_lora_rank o_lora_rank embedding_size input_embedding_size output_embedding_size"),
    (12, "qk_nope_head_dim hidden_size_per_layer_input laurel_rank hc_lowrank adapter_rank router_hidden_size"),
    (8, "qk_rope_head_dim v_head_dim linear_key_head_dim linear_head_dim"),
    (4, "linear_value_head_dim rotary_dim"),
    (5, "linear_num_key_heads linear_num_heads"),
    (10, "linear_num_value_heads mamba_n_heads mamba_num_heads"),
    (16, "mamba_d_head mamba_head_dim index_head_dim indexer_head_dim"),
    (4, "mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size mamba_dt_rank time_step_rank"),
    (2, "index_n_heads index_num_heads indexer_n_heads n_groups"),
    (5, "sliding_window sliding_window_size window_size attention_window_size attention_chunk_size"),
    (64, "max_position_embeddings n_positions n_ctx max_seq_len context_length max_target_positions"),
    (64, "original_max_position_embeddings"),
    (0, "pad_token_id"),
    (1, "bos_token_id decoder_start_token_id cls_token_id"),
    (2, "eos_token_id sep_token_id"),
    (True, "is_decoder"),
    (2, "index_block_size indexer_compress_ratio index_topk_blocks"),
    (4, "index_topk indexer_budget"),
]
_COMMON = {name: value for value, names in _SIZES for name in names.split()}


_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION = _TOWER | {"image_size": 28, "patch_size": 14}
_BYTES = {"hidden_size": HIDDEN, "num_attention_heads": HEADS, "num_hidden_layers": 1, "intermediate_size": 100}
_LOCAL_BYTES = _BYTES | {"vocab_size": VOCABULARY, "hidden_size_global": HIDDEN}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_SHARED_KV = _WINDOWS | {"num_kv_shared_layers": 2}
_NGRAMS = {"indexer_kv_heads": 1, "ngram_vocab_size_base": 50, "split_ngram_parts": 2, "heads_per_ngram": 2}
_ZAMBA = {"layers_block_type": ["linear_attention", "hybrid"] * 2, "num_key_value_heads": HEADS}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_SWA_LATENTS = {"num_attention_heads": 5, "num_key_value_heads": 5, "q_lora_rank": 24, "kv_lora_rank": 24}
_SWA_LATENTS |= {"head_dim": 20, "qk_nope_head_dim": 12, "v_head_dim": 8}

# What a family needs beyond the common sizes: to be valid, to be small, or to have each of its kinds of layer.
_SPECIAL = {
    "bailing_hybrid": {"layer_group_size": 2},
    "bamba": {"attn_layer_indices": [1, 3]},
    "blt": {
        "use_cache": False,  # transformers cannot build its cache
        "encoder_hash_byte_group_vocab": VOCABULARY,
        "patcher_config": _BYTES | {"vocab_size": VOCABULARY},
        "encoder_config": _LOCAL_BYTES,
        "decoder_config": _LOCAL_BYTES,
        "global_config": _BYTES,
    },
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [2, 1, 1]}}},
    "dbrx": {
        "attn_config": {"kv_n_heads": KV_HEADS, "rope_theta": 10000.0, "clip_qkv": 8},
        "ffn_config": {"hidden_size": HIDDEN, "ffn_hidden_size": 44, "moe_num_experts": 6, "moe_top_k": 2},
    },
    "deepseek_v4": {"o_groups": 2},
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
    "dots3_note": {"vision_config": {"adapter_out_dim": HIDDEN}, "audio_config": {"adapter_out_dim": HIDDEN}},
    "dots3_note_text": {f"swa_{name}": value for name, value in _SWA_LATENTS.items()},
    "falcon_h1": {"mamba_d_ssm": 2 * HIDDEN},
    "gemma3": {"vision_config": _VISION, "mm_tokens_per_image": 4},
    "gemma3_text": _WINDOWS,
    "gemma3n_text": _SHARED_KV,
    "gemma4_text": _SHARED_KV | {"global_head_dim": 16, "enable_moe_block": True},
    "gemma4_unified_text": _WINDOWS
    | {"global_head_dim": 16, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "git": {"vision_config": _VISION},
    "got_ocr2": {"vision_config": _VISION | {"mlp_dim": 16, "output_channels": 4, "global_attn_indexes": [0]}},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": _HYBRID,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": _HYBRID,
    "kolibri1_1": {"head_dim": 16},
    "lfm2": {"full_attn_idxs": [1, 3]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"head_dim": 16},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "mllama_text_model": {"cross_attention_layers": [2]},
    "moss_transcribe_diarize": {
        "audio_config": {"d_model": 16, "encoder_ffn_dim": 16, "encoder_layers": 1, "encoder_attention_heads": 2}
    },
    "phi4_multimodal": {
        "vision_config": _VISION,
        "audio_config": {"hidden_size": 16, "intermediate_size": 16, "num_blocks": 1, "num_attention_heads": 2}
        | dict.fromkeys(["ext_pw_out_channel", "depthwise_separable_out_channel", "nemo_conv_channels"], 16),
    },
    "phimoe": {"router_jitter_noise": 0.0},  # with it, the weights of the experts jump as their scores cross
    "qwen4_exp_text": _NGRAMS | {"ple_layer_ids": [2]},
    "qwen4_moe_text": _NGRAMS | {"ple_layer_ids": [2]},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "local_attn_chunk_length": 16}
    | dict.fromkeys(["hidden_dropout_prob", "local_attention_probs_dropout_prob"], 0.0),
    "roc_bert": dict.fromkeys(["shape_vocab_size", "pronunciation_vocab_size"], 20)
    | dict.fromkeys(["shape_embed_dim", "pronunciation_embed_dim"], 8),
    "rwkv": {"rescale_every": 2},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_heads": 2},
    "xmod": {"default_language": "en_XX"},
    "youtu": {"pad_token_id": None},  # transformers zeroes that embedding as it loads, whatever the file holds
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA,
    "zaya": {"num_experts_per_tok": 1},
}
# The text models of the multimodal families that can hold any.
_TEXT_MODELS = {"fuyu": "persimmon", "got_ocr2": "qwen2", "moss_transcribe_diarize": "qwen3"}


def _settings(config_class):
    fields = {field.name for field in dataclasses.fields(config_class)}
    settings = {name: value for name, value in _COMMON.items() if name in fields}
    if "kv_lora_rank" in fields:  # latent attention has keys for each head
        settings["num_key_value_heads"] = HEADS
    if text_type := _TEXT_MODELS.get(config_class.model_type):
        settings["text_config"] = _settings(CONFIG_MAPPING[text_type]) | {"model_type": text_type}
    elif dataclasses.is_dataclass(text_class := config_class.sub_configs.get("text_config")):
        settings["text_config"] = _settings(text_class)
    return settings | copy.deepcopy(_SPECIAL.get(config_class.model_type, {}))


def tiny_config(model_type, **changes):
    config_class = CONFIG_MAPPING[model_type]
    return config_class(**_settings(config_class) | changes)
