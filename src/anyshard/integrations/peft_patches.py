"""Every patch on peft. It has no interface through which a library could add its kinds of layers."""

import functools
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import peft
import torch
import wrapt
from peft.tuners.lora import LoraModel, ParamWrapper
from peft.tuners.tuners_utils import BaseTuner
from peft.utils import save_and_load
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor, nn

from anyshard.checkpoint.staging import publish
from anyshard.integrations import lora, parameter_lora  # `lora` may be half imported: its import of peft leads here
from anyshard.integrations.parameter_lora import Original
from anyshard.models.moe_forward import ExpertsForward
from anyshard.parallel.tensor import StatePlaceholder, defer_state_dict_errors, is_split, sees_own_features
from anyshard.quant import (
    SCHEME_KEY,
    PackedWeight,
    QuantizedEmbedding,
    QuantizedLinear,
    QuantizedStack,
    has_quantized_weights,
    is_transposed,
)
from anyshard.store.model_files import refuse_url
from anyshard.tensor import ShardedTensor

_INITS_THAT_NEED_NO_WEIGHT = (True, False, "gaussian", "orthogonal", "eva")
_MODEL_CARD = "README.md"


def apply_patches() -> None:
    for owner, name, wrapper in (
        (BaseTuner, "inject_adapter", _inject_adapter),
        (LoraModel, "_create_new_module", _create_new_module),
        (ParamWrapper, "get_param", parameter_lora.get_param),
        (ParamWrapper, "_activate_lora", parameter_lora.activate_lora),
        (ParamWrapper, "merge", parameter_lora.merge),
        (ParamWrapper, "unmerge", parameter_lora.unmerge),
        (save_and_load, "_gather_state_dict_for_save", _gather_state),
        (save_and_load, "check_file_exists_on_hf_hub", _look_on_the_hub),
        (peft.PeftModel, "_setup_prompt_encoder", _setup_prompt_encoder),
        (peft.PeftModel, "get_nb_trainable_parameters", _count_parameters),
        (peft.PeftModel, "save_pretrained", _save_pretrained),
    ):
        wrapt.wrap_function_wrapper(owner, name, wrapper)


@contextmanager
def _looking_like_floats(model: nn.Module) -> Iterator[None]:
    """Lets peft choose the targets that it would in the float model, so that an adapter fits both.

    A quantized layer passes for an `nn.Linear` meanwhile, and a quantized stack for a parameter.
    """
    with ExitStack() as undo:
        for parent in list(model.modules()):
            forward = vars(parent).get("forward")
            for stack in forward.spec.stacks if isinstance(forward, ExpertsForward) else ():
                if isinstance(member := getattr(parent, stack.name), QuantizedStack):
                    stand_in = parameter_lora.stand_in_for(parent, stack)
                    setattr(parent, stack.name, stand_in)
                    undo.callback(_put_back, parent, stack.name, member)
            if is_split(parent) or isinstance(parent, QuantizedEmbedding):  # whose quantized layer is an inner part
                continue
            for layer in parent.children():
                if isinstance(layer, QuantizedLinear) and not isinstance(layer, nn.Linear):
                    undo.callback(setattr, layer, "__class__", type(layer))
                    layer.__class__ = _also_linear(type(layer))  # type: ignore[arg-type]
        yield


@functools.cache
def _also_linear(kind: type) -> type:
    return type(kind.__name__, (kind, nn.Linear), {})


def _put_back(parent: nn.Module, name: str, member: nn.Module) -> None:
    delattr(parent, name)
    parent.add_module(name, member)


def _create_new_module(original: Original, _: object, args: Any, kwargs: Any) -> nn.Module:
    config, adapter_name, target = args
    if kwargs.get("parameter_name") is None and (lora.kernel_of(target) or sees_own_features(target)):
        if any(isinstance(target, kind) for kind in config._custom_modules or ()):
            raise NotImplementedError("a split or quantized layer takes plain LoRA, and not a custom module")
        if not isinstance(target, QuantizedLinear):
            config.fan_in_fan_out = is_transposed(target)
        kind = lora.QuantizedLora if lora.kernel_of(target) else lora.PlainLora
        return kind(target, adapter_name, config=config, is_target_conv_1d_layer=is_transposed(target), **kwargs)
    return original(*args, **kwargs)


def _inject_adapter(original: Original, tuner: Any, args: Any, kwargs: Any) -> None:
    for config in tuner.peft_config.values():
        _check_config(config, tuner.model)
    defer_state_dict_errors(tuner.model)
    with _looking_like_floats(tuner.model):
        original(*args, **kwargs)
    for name, module in list(tuner.model.named_modules()):
        if isinstance(module, lora.PlainLora):
            lora.split_adapters(name, module)
        if isinstance(module, AuxiliaryTrainingWrapper) and has_quantized_weights(module):
            raise ValueError(f"{name} is quantized, so it cannot be trained in full: make it one of the target_modules")


def _setup_prompt_encoder(original: Original, model: nn.Module, args: Any, kwargs: Any) -> None:
    defer_state_dict_errors(model)
    original(*args, **kwargs)


def _is_split_or_sharded(model: nn.Module) -> bool:
    return any(map(is_split, model.modules())) or any(isinstance(each, ShardedTensor) for each in model.parameters())


def _check_config(config: Any, model: nn.Module) -> None:
    is_quantized, init = has_quantized_weights(model), getattr(config, "init_lora_weights", True)
    if init not in _INITS_THAT_NEED_NO_WEIGHT and (is_quantized or _is_split_or_sharded(model)):
        raise NotImplementedError(f"init_lora_weights={init!r} needs whole float weights, and this model's are not")
    if is_quantized and getattr(config, "ensure_weight_tying", False):
        raise NotImplementedError("ensure_weight_tying cannot see which quantized weights are tied")


def _gather_state(original: Original, _: object, args: Any, kwargs: Any) -> dict[str, Tensor]:
    """With an adapter on the output layer, peft saves that layer too. A quantized one has not changed."""
    state = original(*args, **kwargs)
    state = {key: each for key, each in state.items() if not _is_packed(key, state)}
    return {key: each.full_tensor() if isinstance(each, ShardedTensor) else each for key, each in state.items()}


def _look_on_the_hub(original: Original, _: object, args: Any, kwargs: Any) -> bool | None:
    """peft takes a model with no config.json for one on the hub, and would send a GGUF file's path there."""
    name = args[0]
    is_gguf = os.path.isfile(name) or ":" in name
    return False if is_gguf else original(*args, **kwargs)


def _is_packed(key: str, state: dict[str, Any]) -> bool:
    """Other libraries' quantized layers have `scales` too, but not beside int32 `codes`."""
    layer, _, field = key.rpartition(".")
    if layer.endswith(".base_layer") and (field in PackedWeight._fields or field.startswith(SCHEME_KEY)):
        return getattr(state.get(f"{layer}.codes"), "dtype", None) is torch.int32
    return isinstance(state[key], StatePlaceholder)


def _count_parameters(original: Original, model: Any, args: Any, kwargs: Any) -> tuple[int, int]:
    """Quantized weights are no parameters, but the model's own count has them."""
    trained, total = original()
    base = model.get_base_model()
    if "num_parameters" in vars(base):
        total += base.num_parameters() - sum(each.numel() for each in base.parameters())
    return trained, total


def _save_pretrained(original: Original, model: nn.Module, args: Any, kwargs: Any) -> None:
    """All ranks may call it with one folder. So each writes to a folder of its own, and then moves whole files."""
    if not _is_split_or_sharded(model):
        return original(*args, **kwargs)

    def save(save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        refuse_url(save_directory)
        folder = Path(save_directory)
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".anyshard-", dir=folder) as staging:
            if (folder / _MODEL_CARD).exists():  # which peft updates
                shutil.copy(folder / _MODEL_CARD, staging)
            original(staging, *args, **kwargs)
            publish(Path(staging), "adapter_config.json")

    return save(*args, **kwargs)
