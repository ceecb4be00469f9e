"""Finds out whether a model's layers form a plain sequence, in which each needs no more of the others than its input.

It runs the model's own loop with a probe in the place of each layer, which takes no weights. The embeddings and all
that a probe returns are NaN, so a value that depends on them shows wherever it turns up.
"""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from anyshard.hf.continuation import Continuation
from anyshard.hf.pipeline.stages import (
    AbsentEmbedding,
    AbsentLayer,
    AbsentOutputLayer,
    StageCut,
    count_layers,
    hidden_states_of,
    layer_list,
    swapped,
    vocabulary_layers,
)
from anyshard.models.isolation import no_warnings, own_generator
from anyshard.models.skeleton import build_twin

# What a layer may return: a tensor, or a tuple of this many values that starts with one.
_FORMS_OF_RESULT = (None, 1, 2, 3)
_PROMPT = [3, 4, 5]


class NoSequence(ValueError):
    """The message says why."""


def whole_cut(skeleton: Any) -> StageCut:
    """That of a stage with all layers, from which any other follows. It raises unless they form a plain sequence."""
    try:
        return _find_cut(skeleton)
    except NoSequence as reason:
        raise NoSequence(f"{type(skeleton).__name__} cannot be split by layers: {reason}") from None


def _find_cut(skeleton: Any) -> StageCut:
    layers, (embedding, output_layer) = layer_list(skeleton), vocabulary_layers(skeleton)
    if not (count_layers(skeleton) and embedding and output_layer):
        raise NoSequence("it lacks a list of layers, a token embedding or an output layer")
    owners = Counter(each for layer in skeleton.get_submodule(layers) for each in layer.parameters())
    if max(owners.values(), default=1) > 1:
        raise NoSequence("its layers share weights")
    count = count_layers(skeleton)
    in_cache = getattr(skeleton.config.get_text_config(decoder=True), "num_hidden_layers", count)
    failures: list[tuple[int, str]] = []
    with torch.no_grad(), own_generator(), no_warnings():
        model = build_twin(skeleton, torch.float32)
        _fill_with_ones(model)
        for form in _FORMS_OF_RESULT:
            cut = StageCut(range(count), layers, embedding, output_layer, form, max(1, in_cache // count))
            trial = _Trial(model, cut)
            try:
                trial.run()
            except NoSequence as reason:
                failures.append((trial.calls, str(reason)))
            except Exception as error:
                failures.append((trial.calls, f"its code needs more of a layer than a call ({error!r})"))
            else:
                return cut
    raise NoSequence(max(failures, key=lambda failure: failure[0])[1])  # of the trial that got furthest


def _fill_with_ones(skeleton: nn.Module) -> None:
    """They take no memory."""
    for module in skeleton.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            ones = torch.ones((), dtype=parameter.dtype, device="cpu").expand(parameter.shape)
            setattr(module, name, nn.Parameter(ones, requires_grad=False))


class _Trial:
    """Reads a prompt and one more token, on the assumption that layers return their results in one form."""

    def __init__(self, model: Any, cut: StageCut) -> None:
        self._model, self._cut = model, cut
        self._form, self._count = cut.form, len(cut.layers)
        self._last_result: Tensor | None = None
        self.calls = 0

    def run(self) -> None:
        model, (_, layers, embedding, output_layer, *_) = self._model, self._cut
        stand_ins: dict[str, nn.Module] = {
            embedding: AbsentEmbedding(model.get_submodule(embedding), torch.nan),
            output_layer: AbsentOutputLayer(model.get_submodule(output_layer)),
        }
        # A model learns its dtype from a parameter, and may have none but those that are left out.
        stand_ins[embedding].register_parameter("dtype_marker", nn.Parameter(torch.empty(0, device="cpu")))
        for index, layer in enumerate(model.get_submodule(layers)):
            probe = stand_ins[f"{layers}.{index}"] = AbsentLayer(layer, index, self._cut)
            probe.register_forward_hook(lambda _, *call, index=index: self._check(index, *call), with_kwargs=True)
        with swapped(model, stand_ins):
            continuation = Continuation(model, _PROMPT, outputs=1)
            logits = continuation.take_logits()
            continuation.extend(_PROMPT[:1], outputs=1)
        if self.calls != 2 * self._count:
            raise NoSequence("it does not call each layer once")
        if logits.isnan().any() or continuation.take_logits().isnan().any():
            raise NoSequence("its logits depend on more than the last layer's result")

    def _check(self, index: int, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
        hidden = hidden_states_of(args, kwargs)
        if index != self.calls % self._count:
            raise NoSequence("it does not call each layer once, in order")
        if not isinstance(hidden, Tensor) or (index > 0 and hidden is not self._last_result):
            raise NoSequence("a layer's input is not just the result of the one before")
        if self.calls == 0 and hidden.shape[:2] != (1, len(_PROMPT)):
            raise NoSequence("its layers do not take one row for each token")
        self.calls += 1
        for value in (*args, *kwargs.values()):
            if value is not hidden:
                _require_independent(value)
        self._last_result = torch.full_like(hidden, 1.0 if index == self._count - 1 else torch.nan)
        if self._form is None:
            return self._last_result
        return self._last_result, *(torch.full_like(hidden, torch.nan) for _ in range(self._form - 1))


def _require_independent(argument: Any) -> None:
    """A stage must be able to make it from the ids alone, and no layer may leave something in it for another."""
    if isinstance(argument, tuple):
        for each in argument:
            _require_independent(each)
    elif isinstance(argument, Tensor):
        if argument.isnan().any():
            raise NoSequence("its layers take more from the embeddings or from each other than their input")
    elif not (argument is None or isinstance(argument, (int, float, str)) or type(argument) is DynamicCache):
        raise NoSequence(f"its layers share a {type(argument).__name__}")
