"""Tiny random models with sizes that divide badly."""

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from anyshard.chat.tokenizer import Tokenizer as EngineTokenizer
from anyshard.convert.text_metadata import tokenizer_json, tokenizer_settings

FAMILIES = {
    "llama": {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 4},
    "qwen2": {},
    "qwen3": {"tie_word_embeddings": True},
    "gemma2": {"sliding_window": 4},
    "phi3": {},
    "gpt2": {"n_inner": 100, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "granite": {"logits_scaling": 2.0},
}


def tiny_model(family="llama", heads=9, kv_heads=3, width=8, attention=None, seed=0, **changes):
    sizes = {"vocab_size": 101, "hidden_size": heads * width, "num_hidden_layers": 2, "num_attention_heads": heads}
    if family != "gpt2":
        sizes |= {"num_key_value_heads": kv_heads, "intermediate_size": 100, "head_dim": width}
    tokens = {"pad_token_id": 60, "bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 128}
    config = AutoConfig.for_model(family, **sizes | tokens | FAMILIES.get(family, {}) | changes)
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
    for parameter in model.parameters():  # biases and norms start as constants, which would hide a wrong cut
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def tiny_mixture(family="mixtral"):
    """Its loss includes the router's."""
    experts = {"num_experts": 4, "moe_intermediate_size": 20} if family == "qwen3_moe" else {"num_local_experts": 4}
    return tiny_model(family, **experts, num_experts_per_tok=2, output_router_logits=True, router_aux_loss_coef=1.0)


def padded_batch():
    ids = torch.randint(3, 101, (3, 7), generator=torch.Generator().manual_seed(1))
    mask = (torch.arange(7) >= torch.tensor([[0], [3], [1]])).long()
    return {"input_ids": ids.masked_fill(mask == 0, 60), "attention_mask": mask}


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def save_with_tokenizer(path, **options):
    """A folder whose tokenizer has one token for each ASCII character."""
    tiny_model(**options).save_pretrained(path)
    tokenizer = Tokenizer(models.BPE({chr(27 + i) if i else "\n": i for i in range(101)}, []))
    tokenizer.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="~").save_pretrained(path)
    return path


def own_tokenizer(tokenizer, config=None):
    """What the engine makes of one of transformers' tokenizers."""
    return EngineTokenizer(tokenizer_settings(tokenizer, config or LlamaConfig()), tokenizer_json(tokenizer), tokenizer)
