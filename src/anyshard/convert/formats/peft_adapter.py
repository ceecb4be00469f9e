"""Merges an adapter into one layer's weights at a time, with peft's own code, on a model that has no other weights."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper, ModulesToSaveWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel

from anyshard import _torch
from anyshard._buffers import fingerprint
from anyshard.models.isolation import no_warnings, own_generator
from anyshard.models.skeleton import build_twin

# Other methods have keys that they leave out by design.
_LORA_WEIGHTS = (".lora_A.default.weight", ".lora_B.default.weight", ".lora_magnitude_vector.default.weight")
# With these, peft changes the base model's weights as it loads the adapter.
_CHANGES_BASE = ("pissa", "olora", "corda", "loftq", "astra", "lora_ga")


class Adapter:
    def __init__(self, folder: Path, skeleton: PreTrainedModel) -> None:
        config: Any = peft.PeftConfig.from_pretrained(str(folder))
        _require_mergeable(config)
        stored = peft.load_peft_weights(str(folder), device="cpu")
        self.digest = fingerprint([torch.tensor(list(repr(_settings_of(config)).encode())), *stored.values()])
        model = _with_unwritten_weights(build_twin(skeleton, torch.float32))
        originals = dict(model.named_parameters(remove_duplicate=False))
        config.inference_mode, config.task_type = True, None
        if isinstance(getattr(config, "init_lora_weights", None), str):
            config.init_lora_weights = True  # some ways read the base weights, and all are overwritten
        with own_generator(), no_warnings():
            _load(peft.get_peft_model(model, config), stored)
        # What the adapter has in full, such as biases or a head.
        self._replaced = {name: each.detach() for name, each in originals.items() if _torch.version(each)}
        self._layers: dict[str, tuple[str, Any]] = {}  # by each parameter's name: its layer's name, and wrapper
        for name, wrapper in _outermost_wrappers(model):
            if isinstance(wrapper, ModulesToSaveWrapper):
                copy = wrapper.modules_to_save["default"]
                self._replaced |= {key: each.detach() for key, each in copy.named_parameters(name)}
            elif isinstance(wrapper, BaseTunerLayer):
                self._layers |= {key: (name, wrapper) for key, _ in wrapper.get_base_layer().named_parameters(name)}
            else:
                raise ValueError(f"its {type(wrapper).__name__} cannot be merged as the model loads")

    def __contains__(self, parameter: str) -> bool:
        return parameter in self._replaced or parameter in self._layers

    def merged(self, parameter: str, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """This parameter with the adapter in it, and the others of its layer. `read` gives one as it was."""
        if parameter not in self._layers:
            return {parameter: self._replaced[parameter]}
        name, wrapper = self._layers[parameter]
        parameters = dict(wrapper.get_base_layer().named_parameters(name))
        for key, each in parameters.items():
            each.data = self._replaced[key].clone() if key in self._replaced else read(key)
        for each in wrapper.modules():  # adapters on several stacks of experts are nested
            if isinstance(each, BaseTunerLayer):
                each.merge(safe_merge=True)
                each.merged_adapters.clear()
        merged = {key: each.data for key, each in wrapper.get_base_layer().named_parameters(name)}
        for each in parameters.values():
            each.data = torch.empty(0)
        return merged


def _require_mergeable(config: Any) -> None:
    if config.is_prompt_learning or getattr(config, "layer_replication", None):
        raise ValueError(
            "it adds tokens or layers, and so cannot be merged: load it with peft.PeftModel.from_pretrained"
        )
    if getattr(config, "kasa_config", None):
        raise ValueError(
            "KaSA changes the base weights, so it cannot be merged: load it with peft.PeftModel.from_pretrained"
        )
    if getattr(config, "megatron_config", None):
        raise ValueError("it is for Megatron's layers")
    if str(getattr(config, "init_lora_weights", "")).lower().startswith(_CHANGES_BASE):
        raise ValueError(
            f"with {config.init_lora_weights} it belongs to changed base weights: convert it to a plain LoRA, with "
            "path_initial_model_for_weight_conversion of peft's save_pretrained"
        )


def _settings_of(config: Any) -> list[tuple[str, object]]:
    """In a form that is equal in all processes, which a set's order is not."""
    return [(key, sorted(value) if isinstance(value, set) else value) for key, value in config.to_dict().items()]


def _with_unwritten_weights(skeleton: PreTrainedModel) -> PreTrainedModel:
    """Pages that nothing writes to take no memory. On the meta device, peft would drop the adapter's weights."""
    for module in skeleton.modules():
        for name, each in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(torch.empty(each.shape), requires_grad=False))
    return skeleton


def _load(model: Any, stored: dict[str, Tensor]) -> None:
    """peft itself passes over weights that it does not know, and only warns of missing ones."""
    result: Any = peft.set_peft_model_state_dict(model, stored)
    if result.unexpected_keys:
        raise ValueError(f"it has weights for another model, such as {result.unexpected_keys[0]}")
    if missing := [key for key in result.missing_keys if key.endswith(_LORA_WEIGHTS)]:
        raise ValueError(f"it lacks {len(missing)} weight(s) that its config calls for, such as {missing[0]}")


def _outermost_wrappers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if isinstance(child, (BaseTunerLayer, AuxiliaryTrainingWrapper)):
            yield prefix + name, child
        else:
            yield from _outermost_wrappers(child, f"{prefix}{name}.")
