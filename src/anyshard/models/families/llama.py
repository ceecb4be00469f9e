"""Llama, and models with its architecture, such as SmolLM2."""

from anyshard.models.families.block_readers import Architecture
from anyshard.models.families.family import Family

FAMILY = Family(
    model_type="llama",
    decoder=Architecture(base_class="LlamaModel", causal_class="LlamaForCausalLM"),
)
