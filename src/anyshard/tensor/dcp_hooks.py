"""The hooks through which torch.distributed.checkpoint saves and loads a sharded tensor, as boxes of it."""

from itertools import product
from typing import Any

import torch
from torch import Tensor

from anyshard.layout import without_partial
from anyshard.tensor.memory import Memory
from anyshard.tensor.subclass import ShardedTensor


def _chunks(x: ShardedTensor) -> list[Any]:
    from torch.distributed.checkpoint import ChunkStorageMetadata

    if x._spec.layout != without_partial(x._spec.layout):
        raise ValueError("torch.distributed.checkpoint cannot take a pending reduction: redistribute it first")
    if 0 in x.shape:
        return [ChunkStorageMetadata(torch.Size([0] * x.ndim), x.shape)]
    return [
        ChunkStorageMetadata(torch.Size(start for start, _ in box), torch.Size(stop - start for start, stop in box))
        for box in product(*(own.ranges() for own in x._spec.selection))
    ]


def _chunks_to_save(x: ShardedTensor, name: str, _: object) -> list[Any]:
    from torch.distributed.checkpoint import metadata, planner

    x._memory.refresh()
    properties = metadata.TensorProperties.create_from_tensor(x._local)
    return [
        planner.WriteItem(
            metadata.MetadataIndex(name, chunk.offsets),
            planner.WriteItemType.SHARD,
            tensor_data=planner.TensorWriteData(chunk, properties, x.shape),
        )
        for chunk in _chunks(x)
    ]


def _chunks_to_load(x: ShardedTensor) -> list[Any]:
    if type(x._memory) is not Memory:
        raise ValueError("torch.distributed.checkpoint cannot load into a view that had to move data: use its base")
    x._memory.written()
    return _chunks(x)


def _view_of_chunk(x: ShardedTensor, index: Any) -> Tensor:
    view = x._local.detach()
    if 0 in x.shape:
        return view.new_empty(x.shape)
    for dim, (own, start) in enumerate(zip(x._spec.selection, index.offset)):
        view = view.narrow(dim, own.count_below(start), dict(own.ranges())[start] - start)
    return view


ShardedTensor.__create_write_items__ = _chunks_to_save  # type: ignore[attr-defined]
ShardedTensor.__create_chunk_list__ = _chunks_to_load  # type: ignore[attr-defined]
ShardedTensor.__get_tensor_shard__ = _view_of_chunk  # type: ignore[attr-defined]
