"""The settings that a GGUF file states for its architecture."""

import math
from contextlib import ExitStack
from typing import Any

from anyshard.convert.formats.foreign.method import read_all
from anyshard.convert.formats.gguf.gguf_header import Header
from anyshard.convert.formats.gguf.tensor_reader import TensorReader
from anyshard.convert.formats.lazy_tensor import LazyTensor

_REQUIRED: Any = object()
# Converters write these for models that do not use them.
_NO_EFFECT: dict[str, tuple[object, ...]] = {
    "attention.max_alibi_bias": (0,),
    "attention.clamp_kqv": (0,),
    "expert_count": (0,),
    "expert_used_count": (0,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_shared_feed_forward_length": (0,),
    "nextn_predict_layers": (0,),
    "pooling_type": (0,),
    "rope.scaling.finetuned": (False, True),
    "tensor_data_layout": ("Meta AI original pth",),
    "use_parallel_residual": (False,),
}


class Settings:
    """It notes which have been asked for, so that none is ignored in silence."""

    def __init__(self, header: Header, architecture: str) -> None:
        self._header, self._prefix = header, f"{architecture}."
        self._unused = {key for key in header.metadata if key.startswith(self._prefix)}

    def get(self, name: str, default: Any = _REQUIRED) -> Any:
        key = self._prefix + name
        self._unused.discard(key)
        value = self._header.metadata.get(key, default)
        if value is _REQUIRED:
            raise ValueError(f"it lacks the setting {key}")
        if isinstance(value, (int, float)) and not 0 <= value < math.inf:
            raise ValueError(f"its {key} is {value}")
        return value

    def positive(self, name: str, default: Any = _REQUIRED) -> float:
        if not isinstance(value := self.get(name, default), (int, float)) or not value:
            raise ValueError(f"its {self._prefix}{name} is {value!r:.60}, and must be a positive number")
        return float(value)

    def count(self, name: str, default: Any = _REQUIRED) -> int:
        """A positive number that is the same for all layers."""
        value = self.get(name, default)
        if isinstance(value, list) and len(set(value)) == 1:
            value = value[0]
        if type(value) is not int or value < 1:
            raise ValueError(f"its {self._prefix}{name} is {value!r:.60}, and must be one positive number")
        return value

    def require(self, name: str, value: object) -> None:
        """For a setting that the model in transformers cannot change."""
        if (stated := self.get(name, value)) != value:
            raise ValueError(f"its {self._prefix}{name} is {stated!r:.60}, and only {value!r} can be run")

    def has_tensor(self, name: str) -> bool:
        return name in self._header.tensors

    def vocabulary_size(self) -> int:
        self.get("vocab_size", None)  # few files state it
        if not self.has_tensor("token_embd.weight"):
            raise ValueError("it lacks the tensor token_embd.weight")
        return self._header.tensors["token_embd.weight"].shape[0]

    def vector(self, name: str, length: int) -> list[float]:
        """The positive values of a tensor that belongs to the config."""
        stored = self._header.tensors.get(name)
        if stored is None or stored.shape != (length,):
            raise ValueError(f"it needs a tensor {name} of {length} values")
        with ExitStack() as open_files:
            tensor = TensorReader({name: stored}, open_files)[name]
            assert isinstance(tensor, LazyTensor)
            values = read_all(tensor).tolist()
        if not all(0 < value < math.inf for value in values):
            raise ValueError(f"its {name} holds a value that is not a positive number")
        return values

    def unused(self) -> list[str]:
        """Those that have not been asked for, and that could change what the model computes."""
        values = {key.removeprefix(self._prefix): self._header.metadata[key] for key in self._unused}
        return sorted(self._prefix + name for name, value in values.items() if value not in _NO_EFFECT.get(name, ()))
