"""Collects the ranks' nested results, in the format of a checkpoint, so that no rank unpickles another's."""

import io
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from transformers.trainer_pt_utils import nested_concat

from anyshard.checkpoint import load, save
from anyshard.distributed import MeshContext

IGNORED_LABEL = -100


def gather_objects(context: MeshContext, value: Any) -> list[Any]:
    """Every rank's value, in rank order, on a mesh of one axis. Tensors come back on the CPU."""
    save(value, stream := io.BytesIO())
    own = torch.frombuffer(stream.getbuffer(), dtype=torch.uint8).to(context.device)
    gathered = context.groups[0].all_gather(own, context.all_gather_json(len(own)))
    stream = io.BytesIO(gathered.cpu().numpy().data)
    return [load(stream, map_location="cpu") for _ in range(context.size)]


def joined(parts: Sequence[Any]) -> Any:
    """The ranks' rows end to end, padded as transformers pads those of several batches."""
    if parts[0] is None:
        return None
    return reduce(lambda rows, part: nested_concat(rows, part, padding_index=IGNORED_LABEL), parts)
