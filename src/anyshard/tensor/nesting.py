"""Finds the tensors among a call's arguments or results."""

import dataclasses
from collections.abc import Iterator, Mapping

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
