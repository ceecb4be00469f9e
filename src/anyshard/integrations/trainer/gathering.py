"""Collects the ranks' nested results, in the format of a checkpoint, so that no rank unpickles another's."""

import io
from typing import Any

import torch

from anyshard.checkpoint import load, save
from anyshard.comm import MeshContext


def gather_objects(context: MeshContext, value: Any) -> list[Any]:
    """Every rank's value, in rank order, on a mesh of one axis. Tensors come back on the CPU."""
    save(value, stream := io.BytesIO())
    own = torch.frombuffer(stream.getbuffer(), dtype=torch.uint8).to(context.device)
    joined = context.groups[0].all_gather(own, context.all_gather_json(len(own)))
    stream = io.BytesIO(joined.cpu().numpy().data)
    return [load(stream, map_location="cpu") for _ in range(context.size)]
