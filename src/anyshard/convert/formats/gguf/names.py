"""Arranges a GGUF file's tensors as the transformers model has them."""

from collections.abc import Mapping
from functools import partial

import gguf
import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from anyshard.convert.formats.gguf.architectures import ARCHITECTURES
from anyshard.convert.formats.lazy_tensor import LazyTensor
from anyshard.layout import Box
from anyshard.models.experts import ExpertsSpec, Stack
from anyshard.models.survey import Survey, join, numbered_layer_of

_ARCHITECTURE_NUMBERS = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}


def arrange(model: PreTrainedModel, architecture: str, stored: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """It raises if the model has no place for a tensor, which it would need to be right."""
    left, survey, config = dict(stored), Survey(model), model.config
    names = gguf.get_tensor_name_map(_ARCHITECTURE_NUMBERS[architecture], config.num_hidden_layers)
    traits = ARCHITECTURES[architecture]
    weights: dict[str, LazyTensor] = {}
    if config.model_type != "phi3":
        _divide_fused_attention(left, config)
    for name, spec in survey.experts.items():
        weights |= _experts(name, spec, left)
    for name in model.state_dict():
        owner, _, member = name.rpartition(".")
        if owner in survey.routers:
            key = f"{_block_of(name)}.ffn_gate_inp.{member}"
        else:
            key = names.get_name(name, try_suffixes=(".weight", ".bias")) or ""
        if (tensor := left.pop(key, None) or left.pop(f"{key}.weight", None)) is None:
            continue
        if traits.rotates_neighbours and owner.endswith((".q_proj", ".k_proj")):
            tensor = _in_halves(tensor, config.head_dim, key)
        if traits.norm_offset and owner.endswith("norm"):
            tensor = LazyTensor(tensor.shape, tensor.dtype, partial(_read_less, tensor, traits.norm_offset))
        weights[name] = tensor
    if left:
        raise ValueError(f"a {config.model_type} model of its settings has no place for its tensor {next(iter(left))}")
    return weights


def _block_of(name: str) -> str:
    return "blk." + str(numbered_layer_of(name)).rpartition(".")[2]


def _divide_fused_attention(left: dict[str, LazyTensor], config: PreTrainedConfig) -> None:
    """The converter can put queries, keys and values in one tensor, for a model that has three."""
    heads = {"q": config.num_attention_heads, "k": config.num_key_value_heads, "v": config.num_key_value_heads}
    for key in [key for key in left if ".attn_qkv." in key]:
        parts = left.pop(key).split([count * config.head_dim for count in heads.values()])
        left.update({key.replace("qkv", kind): part for kind, part in zip(heads, parts)})


def _in_halves(tensor: LazyTensor, head_dim: int, name: str) -> LazyTensor:
    """Puts each head's even features first, and its odd ones after them."""
    if tensor.shape[0] % head_dim or head_dim % 2:
        raise ValueError(f"its tensor {name} has {tensor.shape[0]} rows, which are no heads of {head_dim}")
    return tensor.index_select(0, torch.arange(tensor.shape[0]).view(-1, head_dim // 2, 2).mT.flatten())


def _read_less(tensor: LazyTensor, offset: float, box: Box, out: Tensor) -> None:
    tensor.read(box, out)
    out.sub_(offset)


def _experts(module: str, spec: ExpertsSpec, left: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Takes a layer's stacks out of `left`. A file has the gates in a stack of their own, unless they were fused."""
    block, weights = _block_of(module), {}

    def take(part: str, member: str, stack: Stack, outputs: int) -> LazyTensor:
        key = f"{block}.ffn_{part}_exps.{member}"
        shape = (stack.experts, outputs, stack.inputs) if member == "weight" else (stack.experts, outputs)
        singles = [f"{block}.ffn_{part}.{expert}.{member}" for expert in range(stack.experts)]
        if key not in left and all(each in left and left[each].shape == shape[1:] for each in singles):
            return LazyTensor.stack([left.pop(each) for each in singles])  # as in the first files of Mixtral
        if key not in left or left[key].shape != shape:
            raise ValueError(f"its settings call for a tensor {key} of shape {shape}")
        return left.pop(key)

    def gate_and_up(member: str) -> LazyTensor:
        width = spec.up.outputs
        if f"{block}.ffn_gate_up_exps.{member}" in left:
            halves = take("gate_up", member, spec.up, width)
        else:
            halves = LazyTensor.cat([take(part, member, spec.up, width // 2) for part in ("gate", "up")], dim=1)
        return halves if spec.gates == "halves" else halves.index_select(1, torch.arange(width).view(2, -1).T.flatten())

    for stack in spec.stacks:
        read = gate_and_up if stack is spec.up else partial(take, "down", stack=stack, outputs=stack.outputs)
        weight = read("weight")
        weights[join(module, stack.name)] = weight.transpose(1, 2) if stack.is_transposed else weight
        if stack.bias:
            weights[join(module, stack.bias)] = read("bias")
    return weights
