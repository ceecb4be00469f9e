"""Finds the tensors among a call's arguments or results."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor


def tensors_in(value: object) -> Iterator[Tensor]:
    """Yields every tensor in a nested value. Unlike torch's pytree, this looks into any mapping or dataclass."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple, Mapping)):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(each)
    elif dataclasses.is_dataclass(value):
        yield from tensors_in([getattr(value, field.name, None) for field in dataclasses.fields(value)])


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """A copy of nested arguments, with `function` applied to each tensor."""
    if isinstance(value, Tensor):
        return function(value)
    if type(value) is dict:
        return {key: map_tensors(function, each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_tensors(function, each) for each in value)
    return value
