"""Lets a model's own attention code run on one rank's heads."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from anyshard.comm import MeshContext
from anyshard.layout import Runs
from anyshard.models.families import AttentionAttributes
from anyshard.models.heads import Heads
from anyshard.parallel.tensor import gather_from_region


def use_local_heads(
    attention: nn.Module, attributes: AttentionAttributes, heads: Sequence[Heads], context: MeshContext
) -> None:
    """Tells an attention module that it has only this rank's heads. `heads` has every rank's."""
    own = heads[context.rank]
    counts = dict.fromkeys(attributes.query_heads, own.padded_query)
    counts |= dict.fromkeys(attributes.kv_heads, own.padded_kv)
    sizes = dict.fromkeys(attributes.queries_per_kv, own.queries_per_kv)
    sizes |= dict.fromkeys(attributes.query_features, own.padded_query * own.head_dim)
    for name, value in (counts | sizes).items():
        if hasattr(attention, name):
            setattr(attention, name, value)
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


class _GatherAttentionWeights:
    """A forward hook that gathers the attention weights of all heads, when the caller has asked for them."""

    def __init__(self, heads: Sequence[Heads], context: MeshContext) -> None:
        self._own, self._context = heads[context.rank], context
        self._runs = Runs.from_sizes(len(each.query) for each in heads)

    def __call__(
        self, attention: Any, args: object, kwargs: dict[str, Any], output: tuple[Any, ...]
    ) -> tuple[Any, ...] | None:
        if output[1] is None or not (kwargs.get("output_attentions") or attention.config.output_attentions):
            return None
        result, weights, *rest = output
        unpadded = weights.narrow(1, self._own.first, len(self._own.query))
        return result, gather_from_region(unpadded, self._context, 1, self._runs), *rest
