"""Lets a model's own attention code run on one rank's heads."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from anyshard.distributed import MeshContext
from anyshard.hf.sublayers import kv_split
from anyshard.layout import Runs
from anyshard.layout.heads import Heads
from anyshard.models.families.family import AttentionAttributes
from anyshard.models.survey import join
from anyshard.parallel.tensor import OwnFeatures, gather_from_region, is_within_region


def use_local_heads(
    attention: nn.Module, attributes: AttentionAttributes, heads: Sequence[Heads], context: MeshContext
) -> None:
    """Tells an attention module that it has only this rank's heads. `heads` has every rank's."""
    own = heads[context.rank]
    counts = dict.fromkeys(attributes.query_heads, own.padded_query)
    counts |= dict.fromkeys(attributes.kv_heads, own.padded_kv)
    sizes = dict.fromkeys(attributes.queries_per_kv, own.queries_per_kv)
    for name, value in (counts | sizes).items():
        if hasattr(attention, name):
            setattr(attention, name, value)
    all_queries = sum(len(each.query) for each in heads)
    for prefix, module in attention.named_modules():
        for name in [name for name in vars(module) if join(prefix, name) in attributes.query_features]:
            setattr(module, name, getattr(module, name) // all_queries * own.padded_query)
    if hasattr(attention, "layer_idx") and context.size > 1:
        attention.register_forward_pre_hook(_TakeOwnCachedHeads(heads, context), with_kwargs=True)
    if hasattr(attention, "config"):
        attention.config = _LocalConfig(attention.config, counts)  # type: ignore[assignment]
        attention.register_forward_hook(_GatherAttentionWeights(heads, context), with_kwargs=True, prepend=True)


def config_of(module: nn.Module) -> object | None:
    """The model's own config, where the module has one, even if the module is shown a local one."""
    config = vars(module).get("config")
    return config._config if isinstance(config, _LocalConfig) else config


class _LocalConfig:
    """The model's config, later changes included, but with this rank's numbers of heads."""

    def __init__(self, config: object, counts: dict[str, int]) -> None:
        vars(self).update(counts, _config=config)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_config":  # a copy that is being built has no config yet
            raise AttributeError(name)
        return getattr(self._config, name)


class _TakeOwnCachedHeads:
    """A forward pre-hook for a cache that was filled outside the model with all heads, as prefix tuning does."""

    def __init__(self, heads: Sequence[Heads], context: MeshContext) -> None:
        self._own = OwnFeatures(context, kv_split([replace(each, head_dim=1) for each in heads]))

    def __call__(self, attention: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        cache = next((value for value in (*args, *kwargs.values()) if isinstance(value, Cache)), None)
        layers = getattr(cache, "layers", ())
        if attention.layer_idx is None or attention.layer_idx >= len(layers):
            return
        for name in ("keys", "values"):
            cached = getattr(layers[attention.layer_idx], name, None)
            if cached is not None and self._has_all_heads(cached):
                setattr(layers[attention.layer_idx], name, self._own.pad(self._own.part_of(cached, 1), 1))

    def _has_all_heads(self, cached: Tensor) -> bool:
        if cached.ndim != 4 or cached.shape[1] != self._own.split.size:
            return False
        if self._own.padded.size != self._own.split.size:
            return True
        # This rank uses all heads, so only their gradient is at stake.
        return cached.requires_grad and torch.is_grad_enabled() and not is_within_region(cached)


class _GatherAttentionWeights:
    """A forward hook that gathers the attention weights of all heads, when the caller has asked for them."""

    def __init__(self, heads: Sequence[Heads], context: MeshContext) -> None:
        self._own, self._context = heads[context.rank], context
        self._runs = Runs.from_sizes(len(each.query) for each in heads)

    def __call__(
        self, attention: Any, args: object, kwargs: dict[str, Any], output: tuple[Any, ...]
    ) -> tuple[Any, ...] | None:
        if (
            not isinstance(output, tuple)
            or output[1] is None
            or not (kwargs.get("output_attentions") or attention.config.output_attentions)
        ):
            return None
        result, weights, *rest = output
        unpadded = weights.narrow(1, self._own.first, len(self._own.query))
        return result, gather_from_region(unpadded, self._context, 1, self._runs), *rest
