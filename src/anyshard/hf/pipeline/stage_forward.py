"""Runs a stage of a model through the model's own forward."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from anyshard.hf.pipeline.stages import AbsentLayer, AbsentOutputLayer, StageCut, swapped


class StageForward:
    def __init__(self, model: Any, cut: StageCut) -> None:
        self._model, self._cut = model, cut
        self._every_layer = model.get_submodule(cut.layer_list)
        self._no_output = AbsentOutputLayer(model.get_submodule(cut.output_layer))

    def run(self, forward: Callable[[], object], hidden: Tensor | None) -> Tensor:
        """Returns what the stage's last layer gives while `forward` calls the model. Its first takes `hidden`."""
        results: list[Any] = []
        layers = self._cut.layers
        with ExitStack() as stack:
            stack.enter_context(swapped(self._model, {self._cut.output_layer: self._no_output}))
            if hidden is not None:
                stack.enter_context(self._every_layer[layers.start - 1].giving(hidden))
            last = self._every_layer[layers[-1]]
            stack.enter_context(last.register_forward_hook(lambda _, __, result: results.append(result)))
            forward()
        (result,) = results
        return result if isinstance(result, Tensor) else result[0]

    def finish(self, hidden: Tensor, outputs: int) -> Tensor:
        """The first stage turns the last layer's result into float32 logits, for the last `outputs` tokens."""
        cut = self._cut
        skipped: dict[str, nn.Module] = {
            f"{cut.layer_list}.{index}": AbsentLayer(self._every_layer[index], index, cut) for index in cut.layers
        }
        ids = torch.zeros(hidden.shape[:2], dtype=torch.int64, device="cpu")  # which the logits do not depend on
        arguments: dict[str, Any] = {"attention_mask": torch.ones_like(ids), "use_cache": False, "return_dict": True}
        if "logits_to_keep" in inspect.signature(self._model.forward).parameters:
            arguments["logits_to_keep"] = outputs
        with swapped(self._model, skipped), self._every_layer[-1].giving(hidden):
            return self._model(input_ids=ids, **arguments).logits[0, -outputs:].float()
