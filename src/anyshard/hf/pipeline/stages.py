"""Cuts a model down to a stage: some consecutive layers, with stand-ins for what other stages hold.

The model's own `forward` still runs, and so makes the masks and positions that the stage's layers need. The first
stage also has the embeddings and the output layer, which are often one weight.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, CacheLayerMixin, LinearAttentionCacheLayerMixin

from anyshard.quant import AbsentWeight


class StageCut(NamedTuple):
    """Which layers a stage has, and how a model's modules can be left out. Names are full ones."""

    layers: range
    layer_list: str
    embedding: str
    output_layer: str
    form: int | None  # each layer returns a tuple of this many values, or else a tensor
    cache_layers: int  # how many of the cache's layers each of the model's fills


def layer_list(model: Any) -> str:
    """The name of the list of a model's decoder layers. It is empty if there is no such list."""
    count = getattr(model.config.get_text_config(decoder=True), "num_hidden_layers", None)
    lists = {name: each for name, each in model.named_modules() if isinstance(each, nn.ModuleList)}

    def likelihood(name: str) -> tuple[bool, int]:
        return len(lists[name]) == count, sum(each.numel() for each in lists[name].parameters())

    return max(lists, key=likelihood, default="")


def count_layers(model: Any) -> int:
    name = layer_list(model)
    return len(model.get_submodule(name)) if name else 0


def vocabulary_layers(model: Any) -> tuple[str, str]:
    """The names of the token embedding and of the output layer. Either is empty if the model does not say."""
    names = {module: name for name, module in model.named_modules()}
    return names.get(model.get_input_embeddings(), ""), names.get(model.get_output_embeddings(), "")


def absent_modules(model: Any, layers: range) -> list[str]:
    """The names of those that a stage of these layers leaves to others."""
    name = layer_list(model)
    absent = [f"{name}.{index}" for index in range(count_layers(model)) if index not in layers]
    return absent + list(vocabulary_layers(model)) if layers.start > 0 else absent


def hidden_states_of(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    return args[0] if args else kwargs.get("hidden_states")


class AbsentLayer(nn.Module):
    """Hands on its input, or the hidden states that it has been given in their place."""

    def __init__(self, layer: nn.Module, index: int, cut: StageCut) -> None:
        super().__init__()
        vars(self)["_layer"] = layer  # not a submodule, so that its weights are no part of the model
        self._form = cut.form
        self._cache_layers = range(index * cut.cache_layers, (index + 1) * cut.cache_layers)
        self._replacement: Tensor | None = None

    @contextmanager
    def giving(self, hidden: Tensor) -> Iterator[None]:
        self._replacement = hidden
        try:
            yield
        finally:
            self._replacement = None

    def __getattr__(self, name: str) -> Any:
        """The model's loop may ask a layer what kind it is."""
        return getattr(vars(self)["_layer"], name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        hidden = hidden_states_of(args, kwargs)
        for value in (*args, *kwargs.values()):
            for index in self._cache_layers if isinstance(value, Cache) else ():
                _count_tokens(value, index, hidden)
        hidden = hidden if self._replacement is None else self._replacement
        return hidden if self._form is None else (hidden, *[None] * (self._form - 1))


def _count_tokens(cache: Cache, index: int, hidden: Tensor) -> None:
    """A cache knows its length from its layers, so an absent one keeps a number for each token. None is ever read."""
    marks = hidden.new_full((1, 1, hidden.shape[1], 1), torch.nan)
    layer = cache.layers[index] if index < len(cache.layers) else None
    if layer is None or isinstance(layer, CacheLayerMixin):
        cache.update(marks, marks, index)
    if isinstance(layer, LinearAttentionCacheLayerMixin):
        for state in range(layer.number_of_states):
            cache.update_conv_state(marks[..., 0], index, state_idx=state)


class AbsentEmbedding(nn.Module):
    def __init__(self, embedding: Any, value: float = 0.0) -> None:
        super().__init__()
        self.weight = AbsentWeight(embedding.weight.shape, embedding.weight.dtype, torch.device("cpu"))
        self._value = value

    def forward(self, ids: Tensor) -> Tensor:
        return torch.full((*ids.shape, self.weight.shape[1]), self._value, dtype=self.weight.dtype, device="cpu")


class AbsentOutputLayer(nn.Module):
    """Gives a single logit for each token."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.weight = AbsentWeight(layer.weight.shape, layer.weight.dtype, torch.device("cpu"))

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden.sum(-1, keepdim=True)


def keep_stage(skeleton: Any, cut: StageCut) -> None:
    """Leaves a skeleton only the stage's weights, and the small ones outside all layers."""
    every_layer = skeleton.get_submodule(cut.layer_list)
    for index, layer in enumerate(list(every_layer)):
        if index not in cut.layers:
            every_layer[index] = AbsentLayer(layer, index, cut)
    if cut.layers.start > 0:
        skeleton.set_submodule(cut.embedding, AbsentEmbedding(skeleton.get_submodule(cut.embedding)))
        skeleton.set_submodule(cut.output_layer, AbsentOutputLayer(skeleton.get_submodule(cut.output_layer)))


@contextmanager
def swapped(model: nn.Module, modules: Mapping[str, nn.Module]) -> Iterator[None]:
    """Puts modules in the places that they name, for a while."""
    with ExitStack() as undo:
        for name, module in modules.items():
            undo.callback(model.set_submodule, name, model.get_submodule(name))
            model.set_submodule(name, module)
        yield
