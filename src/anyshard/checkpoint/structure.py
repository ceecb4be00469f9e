"""Converts Python values to JSON nodes and back. Large values stay out of the JSON, as named tensors.

docs/checkpoint-format.md lists the nodes.
"""

import base64
import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from anyshard import _torch
from anyshard._buffers import dtype_named, memory_of
from anyshard.store.file_header import RESERVED, Json, dtype_name
from anyshard.tensor import ShardedTensor, get_memory, get_spec

MAX_NESTING = 100
KeyPath = tuple[object, ...]  # the keys and indices that lead from the top of an object to one value

_MAPPINGS = {"dict": dict, "ordered": OrderedDict, "counter": Counter}
_SEQUENCES = {"list": list, "tuple": tuple, "size": torch.Size, "set": set, "frozenset": frozenset}
_TAGS = {kind: tag for tag, kind in (_MAPPINGS | _SEQUENCES).items()} | {defaultdict: "dict"}
_LEAF_TAGS = ("tensor", "parameter", "quantized", "blob", "numpy")
_NUMPY_KINDS = "biufcSUmM"  # bools, numbers, strings and times, but not objects or records
_MAX_INLINE_BYTES = 1024


def is_stateful(value: object) -> bool:
    """Whether a value is saved through its state dict, as a module, an optimizer or a scheduler is."""
    return not isinstance(value, type) and hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def path_text(path: KeyPath) -> str:
    return "".join(f"[{key!r}]" for key in path) or "the top"


def identity_of(tensor: Tensor) -> object:
    """Returns a key that is equal for tensors that are the same elements of the same memory."""
    if isinstance(tensor, ShardedTensor):
        return id(get_memory(tensor)), get_spec(tensor)
    if not tensor.numel() or tensor.is_quantized:
        return id(tensor)
    return (
        tensor.data_ptr(),
        tensor.device,
        tensor.dtype,
        tensor.shape,
        tensor.stride(),
        tensor.is_conj(),
        tensor.is_neg(),
    )


def flat_structure(names: Iterable[str]) -> Json:
    """Returns the structure of a plain dict that maps each name to the CPU tensor stored under that name."""
    node: list[Json] = ["dict", None]
    for name in names:
        node += [name, ["tensor", name, "cpu", False]]
    return node


def entries_of(structure: Json, keys: Collection[Any]) -> tuple[Json, set[str]]:
    """The structure of some entries of a dict, and the names of their tensors."""
    node: Any = structure
    if type(node) is not list or node[0] not in _MAPPINGS:
        raise ValueError("keys picks entries of a dict, and the checkpoint holds none")
    entries = {decode(key, None): (key, value) for key, value in zip(node[2::2], node[3::2])}
    require_keys(keys, entries)
    picked = [*node[:2], *(part for key in entries if key in keys for part in entries[key])]
    decode(picked, leaves := list[Leaf]())
    return picked, {leaf.name for leaf in leaves}


def require_keys(wanted: Collection[Any], saved: Collection[Any]) -> None:
    if missing := [key for key in wanted if key not in saved]:
        raise ValueError(f"the checkpoint has no {missing[0]!r}, but only {list(dict.fromkeys(saved))}")


class Encoder:
    """Separates a value into a JSON `structure` and the `tensors` that the structure refers to by name."""

    def __init__(self, value: Any) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._names: dict[object, str] = {}  # by the tensor's identity
        self.structure = self._encode(value, ())

    def _encode(self, value: Any, path: KeyPath, inline: bool = False) -> Json:
        """Returns a value's node. An `inline` value, such as a key or a set's member, must lie wholly in the JSON."""
        kind = type(value)
        if len(path) > MAX_NESTING:
            raise ValueError(f"{path_text(path[:4])}... is nested more than {MAX_NESTING} deep, or holds itself")
        if value is None or kind in (str, bool) or (kind is int and value.bit_length() <= 64):
            return value
        if isinstance(value, Tensor) and not inline:
            return self._encode_tensor(value, path)
        if kind is float:
            return value if math.isfinite(value) else ["float", repr(value)]
        tag = _TAGS.get(kind)
        if tag in _MAPPINGS:
            return self._encode_mapping(tag, value, path, inline)
        if tag:
            inline = inline or kind in (set, frozenset)
            return [tag, *(self._encode(item, (*path, index), inline) for index, item in enumerate(value))]
        if is_stateful(value) and not inline:
            return self._encode(value.state_dict(), path)
        return self._encode_other(value, path, inline)

    def _encode_mapping(self, tag: str, mapping: Mapping[Any, Any], path: KeyPath, inline: bool) -> Json:
        metadata = _torch.state_metadata(mapping)
        node: list[Json] = [tag, self._encode(metadata, (*path, "_metadata"), inline=True)]
        for key, item in mapping.items():
            node.append(self._encode(key, (*path, key), inline=True))
            node.append(self._encode(item, (*path, key), inline))
        return node

    def _encode_other(self, value: Any, path: KeyPath, inline: bool) -> Json:
        kind = type(value)
        if kind is int:
            return ["int", hex(value)]
        if kind is complex:
            return ["complex", repr(value)]
        if kind is torch.dtype:
            return ["dtype", dtype_name(value)]
        if kind is torch.device:
            return ["device", str(value)]
        if kind is range:
            return ["range", value.start, value.stop, value.step]
        if isinstance(value, np.dtype) and value.kind in _NUMPY_KINDS:
            return ["numpy_dtype", value.str]
        if isinstance(value, np.generic) and value.dtype.kind in _NUMPY_KINDS:
            array = np.asarray(value)
            return ["numpy_scalar", array.dtype.str, base64.b64encode(array.tobytes()).decode()]
        if kind in (bytes, bytearray) and (inline or len(value) <= _MAX_INLINE_BYTES):
            return [kind.__name__, base64.b64encode(value).decode()]
        if kind in (bytes, bytearray):
            return ["blob", self._store(_as_tensor(np.frombuffer(value, np.uint8)), path), kind.__name__]
        if kind is np.ndarray and value.dtype.kind in _NUMPY_KINDS and not inline:
            flat = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
            return ["numpy", self._store(_as_tensor(flat), path), value.dtype.str, list(value.shape)]
        detail = f" of {value.dtype}" if kind is np.ndarray else ""
        raise TypeError(
            f"cannot save the {kind.__name__}{detail} at {path_text(path)}: make it a tensor or a plain value"
        )

    def _encode_tensor(self, tensor: Tensor, path: KeyPath) -> Json:
        is_known = type(tensor) in (Tensor, nn.Parameter, ShardedTensor) and not tensor.is_nested
        if not is_known or tensor.layout is not torch.strided or tensor.is_meta:
            what = f"{type(tensor).__name__} ({tensor.layout}, on {tensor.device})"
            raise TypeError(f"cannot save the {what} at {path_text(path)}: only dense tensors with data can be saved")
        if tensor.is_quantized:
            return self._encode_quantized(tensor, path)
        tag = "parameter" if isinstance(tensor, nn.Parameter) else "tensor"
        return [tag, self._store(tensor, path), "cpu" if tensor.is_cpu else str(tensor.device), tensor.requires_grad]

    def _encode_quantized(self, tensor: Tensor, path: KeyPath) -> Json:
        if tensor.dtype not in (torch.qint8, torch.quint8, torch.qint32):
            raise TypeError(f"cannot save the tensor of {tensor.dtype} at {path_text(path)}")
        quantization: list[Json]
        if tensor.qscheme() == torch.per_tensor_affine:
            quantization = [tensor.q_scale(), tensor.q_zero_point()]
        else:
            quantization = [
                tensor.q_per_channel_scales().tolist(),
                tensor.q_per_channel_zero_points().tolist(),
                tensor.q_per_channel_axis(),
            ]
        return ["quantized", self._store(tensor.int_repr(), path), *quantization]

    def _store(self, tensor: Tensor, path: KeyPath) -> str:
        """Adds a tensor to `tensors`, unless it is there already, and returns its name."""
        identity = identity_of(tensor)
        if identity not in self._names:
            name = self._unused_name(path)
            self._names[identity] = name
            self.tensors[name] = tensor
        return self._names[identity]

    def _unused_name(self, path: KeyPath) -> str:
        dotted = ".".join(map(str, path))
        name = dotted.encode(errors="replace").decode() or "tensor"  # a key may not be valid Unicode
        if name in RESERVED or name in self.tensors:
            name = f"{name}#{len(self.tensors)}"
        while name in self.tensors:
            name += "#"
        return name


def _as_tensor(data: "np.ndarray[Any, Any]") -> Tensor:
    """Views an array of bytes as a tensor. The array may be read-only, because saving never writes to it."""
    if not data.size:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.from_numpy(np.asarray(_Writable(data)))


class _Writable:
    """Presents an array's memory as writable, because torch warns about a read-only array."""

    def __init__(self, array: "np.ndarray[Any, Any]") -> None:
        self.array = array  # keeps the memory alive
        self.__array_interface__ = array.__array_interface__ | {"data": (array.ctypes.data, False)}


@dataclass(eq=False)
class Leaf:
    """Stands in a decoded structure for a value whose bytes are in the stored tensor `name`."""

    tag: str
    name: str
    details: list[Any]  # the rest of the node, whose meaning depends on the tag
    # The caller's tensor to fill, or an empty one in the layout that the value should have.
    destination: Tensor | None = field(default=None, init=False)

    @property
    def is_tensor(self) -> bool:
        return self.tag in ("tensor", "parameter")

    @property
    def saved_device(self) -> torch.device:
        """The device that a tensor or a parameter was saved from."""
        if self.details[0] == "meta":
            raise ValueError("a tensor on the meta device has no values to save")
        return torch.device(self.details[0])

    @property
    def _requires_grad(self) -> bool:
        return self.details[1]

    def value(self, stored: Tensor) -> Any:
        """Makes the value that was saved, from the contents of its stored tensor."""
        if self.tag == "parameter":
            return stored if isinstance(stored, nn.Parameter) else nn.Parameter(stored, self._requires_grad)
        if self.tag == "tensor":
            if stored.requires_grad == self._requires_grad:
                return stored
            return stored.detach().requires_grad_(self._requires_grad)
        if self.tag == "quantized":
            return _torch.make_quantized(stored, *self.details)
        if self.tag == "blob":
            kind = {"bytes": bytes, "bytearray": bytearray}[self.details[0]]
            return kind(memory_of(stored))
        flat = np.frombuffer(memory_of(stored), _numpy_dtype(self.details[0]))
        return flat.reshape(self.details[1])


def _numpy_dtype(text: str) -> "np.dtype[Any]":
    """Parses a dtype such as "<f4" or "<M8[ns]", and refuses any that could hold objects."""
    if text[1] not in _NUMPY_KINDS or not text[2:].replace("[", "").replace("]", "").isalnum():
        raise ValueError(f"{text} is not a plain dtype")
    return np.dtype(text)


# For each tag, the function that makes the value from the rest of its node.
_SCALARS: dict[str, Callable[..., object]] = {
    "float": float,
    "int": lambda text: int(text, 16),
    "complex": complex,
    "dtype": dtype_named,
    "device": torch.device,
    "range": range,
    "bytes": lambda text: base64.b64decode(text),
    "bytearray": lambda text: bytearray(base64.b64decode(text)),
    "numpy_dtype": _numpy_dtype,
    "numpy_scalar": lambda dtype, text: np.frombuffer(base64.b64decode(text), _numpy_dtype(dtype))[0],
}


def decode(node: Any, leaves: list[Leaf] | None, depth: int = 0) -> Any:
    """Returns a node's value, with a `Leaf` wherever a stored tensor belongs. Each leaf is also added to `leaves`.

    `leaves` is None for a value that must lie wholly in the JSON, such as a key or a set's member.
    """
    if not isinstance(node, (list, dict)):
        return node
    if isinstance(node, dict) or depth > MAX_NESTING:
        raise ValueError(f"it has a JSON object, or is nested more than {MAX_NESTING} deep")
    tag, *parts = node
    if tag in _SCALARS:
        return _SCALARS[tag](*parts)
    if tag in _LEAF_TAGS:
        if leaves is None:
            raise ValueError(f"it has a {tag} where only a plain value can be")
        leaves.append(Leaf(tag, name=parts[0], details=parts[1:]))
        return leaves[-1]
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](
            [decode(part, leaves if tag in ("list", "tuple") else None, depth + 1) for part in parts]
        )
    keys = [decode(part, None, depth + 1) for part in parts[1::2]]
    values = [decode(part, leaves, depth + 1) for part in parts[2::2]]
    mapping: Any = _MAPPINGS[tag](dict(zip(keys, values, strict=True)))
    if (metadata := decode(parts[0], None, depth + 1)) is not None:
        _torch.set_state_metadata(mapping, metadata)
    return mapping
