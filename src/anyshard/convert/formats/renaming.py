"""Applies transformers' key conversions, which rename, merge, stack and divide a checkpoint's weights."""

import copy
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from anyshard.convert.formats.lazy_tensor import LazyTensor


def convert_weights(model: PreTrainedModel, stored: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """The stored weights as the model has them. One that it has no place for keeps its name."""
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    state = model.state_dict()

    weights: dict[str, LazyTensor] = {}
    pending: dict[str, Any] = {}  # a converter with its inputs, by the name of its first result
    merged: dict[tuple[str, str], list[str]] = defaultdict(list)  # the stored names, by result and pattern
    for key in sorted(stored, key=dot_natural_key):  # the order in which experts are stacked
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name not in state:
            weights.setdefault(key, stored[key])
        elif pattern is None:
            weights[name] = stored[key]
        else:
            if name not in pending:
                pending[name] = copy.deepcopy(by_pattern[pattern])
            pending[name].add_tensor(name, key, pattern, stored[key])
            merged[name, pattern].append(key)
    for (name, _), keys in merged.items():
        _require_numbered_in_order(name, keys)
    for name, converter in pending.items():
        weights |= _run(converter, name, model)
    return weights


def _require_numbered_in_order(name: str, keys: list[str]) -> None:
    """Converters stack weights by position, so a gap in the experts' numbers would pair the wrong ones."""
    for position, key in enumerate(keys if len(keys) > 1 else ()):
        if position not in _numbers_that_vary(key, keys[position - 1]):
            raise ValueError(
                f"the stored weights of {name} are not numbered from 0 without a gap: {key} is out of place"
            )


def _numbers_that_vary(key: str, other: str) -> list[int]:
    return [int(own) for own, theirs in zip(re.findall(r"\d+", key), re.findall(r"\d+", other)) if own != theirs]


def _run(converter: Any, name: str, model: PreTrainedModel) -> dict[str, LazyTensor]:
    try:
        results = converter.convert(name, model=model, config=model.config)
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            f"the stored weights of {name} cannot be converted by {converter.operations}: {error}"
        ) from None
    return {key: result[0] if isinstance(result, list) else result for key, result in results.items()}


def is_expected_to_be_unused(model: PreTrainedModel, name: str) -> bool:
    """Whether the model's checkpoints are known to hold such a weight, as they do a head for speculation."""
    return any(re.search(pattern, name) for pattern in model._keys_to_ignore_on_load_unexpected or ())
