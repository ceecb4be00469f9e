"""Reads parts of a GGUF file's tensors."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from math import prod
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from anyshard._buffers import memory_of
from anyshard.checkpoint.readers import file_identity, read_at
from anyshard.convert.formats.foreign.codes import Codes
from anyshard.convert.formats.foreign.matrix import ForeignMatrix
from anyshard.convert.formats.gguf.block_types import BLOCK_TYPES, FLOAT_TYPES, codes_of
from anyshard.convert.formats.gguf.gguf_header import GgufTensor
from anyshard.convert.formats.lazy_tensor import LazyTensor
from anyshard.layout import Box
from anyshard.tensor import take_box


class TensorReader:
    """It reads and does not map, so a rank's memory holds no more of the files than a slab."""

    def __init__(self, tensors: Mapping[str, GgufTensor], open_files: ExitStack) -> None:
        self._tensors = tensors
        self._files: dict[Path, BinaryIO] = {}
        for path in dict.fromkeys(each.path for each in tensors.values()):
            self._files[path] = open_files.enter_context(open(path, "rb", buffering=0))  # noqa: SIM115

    def identity(self) -> str:
        return " ".join(file_identity(file.fileno()) for file in self._files.values())

    def __getitem__(self, name: str) -> LazyTensor | ForeignMatrix:
        tensor = self._tensors[name]
        if tensor.type in FLOAT_TYPES:
            return LazyTensor(tensor.shape, FLOAT_TYPES[tensor.type], partial(self._read_floats, tensor))
        if tensor.type not in BLOCK_TYPES or len(tensor.shape) not in (2, 3):
            raise ValueError(
                f"{name} of {tensor.path} is {tensor.type.name} of shape {tensor.shape}, which anyshard cannot read"
            )
        quant_format, read = BLOCK_TYPES[tensor.type].format, partial(self._read_codes, tensor)
        return ForeignMatrix(tensor.type.name, tensor.shape, tensor.nbytes, quant_format, read)

    def _read_codes(self, tensor: GgufTensor, rows: range) -> Codes:
        return codes_of(tensor.type, self._read_rows(tensor, rows))

    def _read_floats(self, tensor: GgufTensor, box: Box, out: Tensor) -> None:
        if len(box) == 1:
            out.copy_(take_box(self._read_rows(tensor, range(1)).view(out.dtype)[0], box))
        elif len(box) == 2:
            for (start, stop), part in zip(box[0], out.split([stop - start for start, stop in box[0]])):
                rows = self._read_rows(tensor, range(start, stop)).view(out.dtype)
                part.copy_(take_box(rows, [[(0, len(rows))], box[1]]))
        else:
            nbytes = tensor.nbytes // tensor.shape[0]
            for index, part in zip((index for each in box[0] for index in range(*each)), out):
                one = tensor._replace(shape=tensor.shape[1:], offset=tensor.offset + index * nbytes, nbytes=nbytes)
                self._read_floats(one, box[1:], part)

    def _read_rows(self, tensor: GgufTensor, rows: range) -> Tensor:
        row_bytes = tensor.nbytes // prod(tensor.shape[:-1])
        data = torch.empty(len(rows), row_bytes, dtype=torch.uint8, device="cpu")
        offset = tensor.offset + rows.start * row_bytes
        read_at(self._files[tensor.path].fileno(), memory_of(data), offset, tensor.stamp, str(tensor.path))
        return data
