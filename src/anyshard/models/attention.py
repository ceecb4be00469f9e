"""Lets a model's own attention code run on one rank's heads."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from anyshard.comm import MeshContext
from anyshard.layout import Runs
from anyshard.models.planner import Heads
from anyshard.parallel import gather


def adapt_attention(module: nn.Module, heads: Sequence[Heads], context: MeshContext) -> None:
    mine = heads[context.rank]
    queries = mine.kv_seen * mine.group
    counts = {"num_heads": queries, "num_attention_heads": queries, "num_key_value_heads": mine.kv_seen}
    width: Any = getattr(module, "head_dim", None) or module.head_size
    for name, value in (counts | {"num_key_value_groups": mine.group, "split_size": queries * width}).items():
        if hasattr(module, name):
            setattr(module, name, value)
    if hasattr(module, "config"):
        module.config = _LocalConfig(module.config, counts)  # type: ignore[assignment]
        module.register_forward_hook(_WholeWeights(heads, context), with_kwargs=True, prepend=True)


class _LocalConfig:
    """The model's config, later changes included, but with this rank's numbers of heads."""

    def __init__(self, config: object, counts: dict[str, int]) -> None:
        vars(self).update(counts, _config=config)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_config":
            raise AttributeError(name)
        return getattr(self._config, name)


class _WholeWeights:
    """Gathers the attention weights of all heads, when the caller has asked for them."""

    def __init__(self, heads: Sequence[Heads], context: MeshContext) -> None:
        self._mine, self._context = heads[context.rank], context
        self._runs = Runs.from_sizes(len(each.query) for each in heads)

    def __call__(self, module: Any, args: object, kwargs: dict[str, Any], output: Any) -> Any:
        if output[1] is None or not (kwargs.get("output_attentions") or module.config.output_attentions):
            return None
        own = output[1].narrow(1, self._mine.first, len(self._mine.query))
        return output[0], gather(own, self._context, 1, self._runs), *output[2:]
