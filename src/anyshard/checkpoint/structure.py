"""Python values to JSON and back. What is large stays out of the JSON, as named tensors."""

import base64
import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from anyshard import _torch
from anyshard._buffers import memory_of
from anyshard.checkpoint.header import RESERVED, dtype_name, dtype_named
from anyshard.tensor import ShardedTensor, get_memory, get_spec

MOST_NESTING = 100
Path = tuple[Any, ...]

_MAPPINGS = {"dict": dict, "ordered": OrderedDict, "counter": Counter}
_SEQUENCES = {"list": list, "tuple": tuple, "size": torch.Size, "set": set, "frozenset": frozenset}
_TAGS = {kind: tag for tag, kind in (_MAPPINGS | _SEQUENCES).items()} | {defaultdict: "dict"}
_NUMPY_KINDS = "biufcSUmM"
_INLINE_BYTES = 1024


def is_stateful(value: object) -> bool:
    """Such as a module, an optimizer or a scheduler."""
    return not isinstance(value, type) and hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def path_text(path: Path) -> str:
    return "".join(f"[{key!r}]" for key in path) or "the top"


def identity_of(tensor: Tensor) -> object:
    """Equal for tensors that are the same elements of the same memory."""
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


def flat_structure(names: Iterable[str]) -> Any:
    """That of a dict of CPU tensors, each stored under its key."""
    return ["dict", None, *(part for name in names for part in (name, ["tensor", name, "cpu", False]))]


class Encoder:
    def __init__(self, value: Any) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._names: dict[object, str] = {}
        self.structure = self._encode(value, ())

    def _encode(self, value: Any, path: Path, inline: bool = False) -> Any:
        """Keys and the members of sets are `inline`."""
        kind = type(value)
        if len(path) > MOST_NESTING:
            raise ValueError(f"{path_text(path[:4])}... is nested more than {MOST_NESTING} deep, or holds itself")
        if value is None or kind in (str, bool) or (kind is int and abs(value) >> 64 == 0):
            return value
        if isinstance(value, Tensor) and not inline:
            return self._tensor(value, path)
        if kind is float:
            return value if math.isfinite(value) else ["float", repr(value)]
        if (tag := _TAGS.get(kind)) in _MAPPINGS:
            node = [tag, self._encode(getattr(value, "_metadata", None), (*path, "_metadata"), inline=True)]
            for key, item in value.items():
                node += self._encode(key, (*path, key), inline=True), self._encode(item, (*path, key), inline)
            return node
        if tag:
            inline = inline or kind in (set, frozenset)
            return [tag, *(self._encode(item, (*path, index), inline) for index, item in enumerate(value))]
        if is_stateful(value) and not inline:
            return self._encode(value.state_dict(), path)
        return self._other(value, path, inline)

    def _other(self, value: Any, path: Path, inline: bool) -> Any:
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
        if kind in (bytes, bytearray) and (inline or len(value) <= _INLINE_BYTES):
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

    def _tensor(self, tensor: Tensor, path: Path) -> Any:
        is_known = type(tensor) in (Tensor, nn.Parameter, ShardedTensor) and not tensor.is_nested
        if not is_known or tensor.layout is not torch.strided or tensor.is_meta:
            what = f"{type(tensor).__name__} ({tensor.layout}, on {tensor.device})"
            raise TypeError(f"cannot save the {what} at {path_text(path)}: only dense tensors with data can be saved")
        if tensor.is_quantized:
            if tensor.dtype not in (torch.qint8, torch.quint8, torch.qint32):
                raise TypeError(f"cannot save the tensor of {tensor.dtype} at {path_text(path)}")
            grid: list[Any]
            if tensor.qscheme() == torch.per_tensor_affine:
                grid = [tensor.q_scale(), tensor.q_zero_point()]
            else:
                grid = [
                    tensor.q_per_channel_scales().tolist(),
                    tensor.q_per_channel_zero_points().tolist(),
                    tensor.q_per_channel_axis(),
                ]
            return ["quantized", self._store(tensor.int_repr(), path), *grid]
        tag = "parameter" if isinstance(tensor, nn.Parameter) else "tensor"
        return [tag, self._store(tensor, path), "cpu" if tensor.is_cpu else str(tensor.device), tensor.requires_grad]

    def _store(self, tensor: Tensor, path: Path) -> str:
        if (name := self._names.get(identity := identity_of(tensor))) is None:
            name = stem = ".".join(map(str, path)).encode(errors="replace").decode() or "tensor"
            if name in RESERVED or name in self.tensors:
                name = f"{stem}#{len(self.tensors)}"
            while name in self.tensors:
                name += "#"
            self._names[identity], self.tensors[name] = name, tensor
        return name


def _as_tensor(data: "np.ndarray[Any, Any]") -> Tensor:
    """It is only ever read, so a read-only array is safe to share."""
    if not data.size:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.from_numpy(np.asarray(_Writable(data)))


class _Writable:
    def __init__(self, array: "np.ndarray[Any, Any]") -> None:
        self.array = array
        self.__array_interface__ = array.__array_interface__ | {"data": (array.ctypes.data, False)}


@dataclass(eq=False)
class Leaf:
    """Stands in a decoded structure for a value whose bytes are in the stored tensor `name`."""

    tag: str
    name: str
    details: list[Any]
    # The caller's tensor to fill, or an empty one in the layout that the value should have.
    destination: Tensor | None = field(default=None, init=False)

    @property
    def is_tensor(self) -> bool:
        return self.tag in ("tensor", "parameter")

    def value(self, stored: Tensor) -> Any:
        if self.tag == "parameter":
            return stored if isinstance(stored, nn.Parameter) else nn.Parameter(stored, self.details[1])
        if self.tag == "tensor":
            return (
                stored if stored.requires_grad == self.details[1] else stored.detach().requires_grad_(self.details[1])
            )
        if self.tag == "quantized":
            return _torch.make_quantized(stored, *self.details)
        if self.tag == "blob":
            return {"bytes": bytes, "bytearray": bytearray}[self.details[0]](memory_of(stored))
        return np.frombuffer(memory_of(stored), _numpy_dtype(self.details[0])).reshape(self.details[1])


def _numpy_dtype(text: str) -> "np.dtype[Any]":
    if text[1] not in _NUMPY_KINDS or not text[2:].replace("[", "").replace("]", "").isalnum():
        raise ValueError(f"{text} is not a plain dtype")
    return np.dtype(text)


_SCALARS: dict[str, Any] = {
    "float": float,
    "int": lambda text: int(text, 16),
    "complex": complex,
    "dtype": dtype_named,
    "device": torch.device,
    "range": range,
    "bytes": base64.b64decode,
    "bytearray": lambda text: bytearray(base64.b64decode(text)),
    "numpy_dtype": _numpy_dtype,
    "numpy_scalar": lambda dtype, text: np.frombuffer(base64.b64decode(text), _numpy_dtype(dtype))[0],
}


def decode(node: Any, leaves: list[Leaf], depth: int = 0) -> Any:
    """The saved value, with a `Leaf`, also added to `leaves`, wherever a stored tensor belongs."""
    if type(node) is not list:
        return node
    if depth > MOST_NESTING:
        raise ValueError(f"it is nested more than {MOST_NESTING} deep")
    tag, *parts = node
    if tag in _SCALARS:
        return _SCALARS[tag](*parts)
    if tag in ("tensor", "parameter", "quantized", "blob", "numpy"):
        leaves.append(Leaf(tag, parts[0], parts[1:]))
        return leaves[-1]
    items = [decode(part, leaves, depth + 1) for part in parts]
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](items)
    mapping: Any = _MAPPINGS[tag](dict(zip(items[1::2], items[2::2], strict=True)))
    if items[0] is not None:
        mapping._metadata = items[0]
    return mapping
