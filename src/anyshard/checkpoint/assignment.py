"""Decides which rank writes each piece of a sharded checkpoint."""

import json
import re
import warnings
from collections import defaultdict
from math import prod
from typing import Any

import torch
import xxhash
from torch import Tensor

from anyshard._buffers import fingerprint
from anyshard.checkpoint.manifest import ManifestEntry, as_box
from anyshard.checkpoint.structure import Encoder
from anyshard.comm import MeshContext, SingleProcess
from anyshard.layout import Box, Partial, Replicate, total, whole
from anyshard.tensor import ShardedTensor, get_spec


def part_of(tensor: Tensor) -> tuple[Tensor, Box]:
    """The values that this rank holds, and where they lie."""
    if not isinstance(tensor, ShardedTensor):
        return tensor, whole(tuple(tensor.shape))
    with torch.no_grad():
        tensor = tensor.redistribute([Replicate() if isinstance(p, Partial) else p for p in tensor.placements])
        return tensor.to_local(), get_spec(tensor).box


def assign(
    encoded: Encoder, parts: dict[str, tuple[Tensor, Box]], files: list[str], context: MeshContext | SingleProcess
) -> dict[str, ManifestEntry]:
    """Gives each piece to the least loaded rank that holds it, or to the first if the copies differ."""
    holders: dict[tuple[str, str], list[int]] = defaultdict(list)
    for rank, boxes in enumerate(context.all_gather_json({name: json.dumps(box) for name, (_, box) in parts.items()})):
        for piece in boxes.items():
            holders[piece].append(rank)
    shared = [name for (name, _), each in holders.items() if len(each) > 1 and context.rank in each]
    prints, structures = zip(
        *context.all_gather_json(
            [{name: fingerprint([parts[name][0]]) for name in shared}, _without_devices(encoded.structure)]
        )
    )
    differing = ["the plain values"] * (len(set(structures)) > 1)
    tensors = {name: ManifestEntry(x.dtype, tuple(x.shape), {}) for name, x in encoded.tensors.items()}
    loads = [0] * len(files)
    for (name, text), candidates in holders.items():
        if nbytes := prod(map(total, box := as_box(json.loads(text)))) * tensors[name].dtype.itemsize:
            are_equal = len({prints[rank].get(name) for rank in candidates}) == 1
            writer = min(candidates, key=loads.__getitem__) if are_equal else candidates[0]
            differing += [name] * (not are_equal)
            tensors[name].pieces[files[writer]] = box
            loads[writer] += nbytes
    for name, spread in tensors.items():
        try:
            spread.check()
        except ValueError:
            raise ValueError(f"{name} is sharded in different ways on different ranks") from None
    if differing:
        listed = ", ".join(differing[:5]) + f" and {len(differing) - 5} more" * (len(differing) > 5)
        warnings.warn(f"the ranks' copies differ, and only the first rank's is saved: {listed}", stacklevel=3)
    return tensors


def _without_devices(structure: Any) -> str:
    return xxhash.xxh3_64_hexdigest(re.sub(r'"cuda:\d+"', '"cuda"', json.dumps(structure)).encode())
