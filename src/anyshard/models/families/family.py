"""What can be said about a family of models. The defaults fit Llama."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from anyshard.models.families.block_readers import Architecture
from anyshard.models.styles import Style


@dataclass(frozen=True, kw_only=True)
class AttentionAttributes:
    """The attributes in which an attention module keeps its sizes. Any that it lacks is passed over.

    The defaults have all of transformers' usual names, as they also serve a user's own module around its layers.
    """

    # A sublayer that has one of these is split by heads.
    head_dim: tuple[str, ...] = ("head_dim", "head_size")
    # So is one that has one of these, its number of heads, of which none then shares its keys with another.
    head_count: tuple[str, ...] = ()
    # The rest are set to this rank's numbers. The numbers of heads are also set in the config that the module sees.
    query_heads: tuple[str, ...] = ("num_heads", "num_attention_heads")
    kv_heads: tuple[str, ...] = ("num_key_value_heads",)
    queries_per_kv: tuple[str, ...] = ("num_key_value_groups",)
    # Sizes in proportion to the number of query heads. They may belong to a submodule, as "conv1d.groups" does.
    query_features: tuple[str, ...] = ("split_size",)


@dataclass(frozen=True, kw_only=True)
class Family:
    """All that is known of one kind of model."""

    # As in its config.json.
    model_type: str
    # Other model types to which all that follows applies.
    relatives: tuple[str, ...] = ()
    # A style for each pattern of names of modules or parameters within the base model, where * is one part of a
    # name. They add to the config's `base_model_tp_plan`, and overrule it.
    styles: Mapping[str, Style] | None = None
    attention: AttentionAttributes = field(default_factory=AttentionAttributes)
    # Given the config, patterns as in fnmatch for layers whose weights are read only in a branch that is not taken.
    called_layers: Callable[[Any], tuple[str, ...]] = lambda config: ()
    # Without it, a quantized model decodes through transformers' own code, with a warning.
    decoder: Architecture | None = None
    # The endings of stored names that no model reads. Old files hold attention masks and rotary tables.
    obsolete_weights: tuple[str, ...] = (".attn.bias", "masked_bias", "inv_freq")
