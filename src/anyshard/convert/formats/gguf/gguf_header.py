"""Reads a GGUF file's metadata and list of tensors with the gguf package, and checks them against the file."""

import struct
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType

from anyshard.layout import Shape
from anyshard.store.file_header import CheckpointError, parsing
from anyshard.store.integrity import Stamp

# Each is several times what the largest real files have.
_MAX_HEADER_BYTES = 64 << 20
_MAX_ENTRIES = 1 << 16
_MAX_ARRAY_LENGTH = 1 << 21
_MAX_DIMS = 4
_LENGTH = struct.Struct("<Q")


class GgufTensor(NamedTuple):
    type: GGMLQuantizationType
    shape: Shape  # in torch's order
    path: Path
    offset: int  # in the file
    nbytes: int
    stamp: Stamp  # of the file that the header was read from


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]


def read_header(path: Path) -> Header:
    stamp = Stamp.of(path)
    with parsing(str(path), "header"):
        reader = _CheckedReader(path)
        metadata = {key: field.contents() for key, field in reader.fields.items()}
        tensors = dict(_tensor_of(field, path, stamp, int(reader.data_offset)) for field in reader.tensor_fields)
    stamp.require(path, str(path))
    if len(tensors) < len(reader.tensor_fields):
        raise CheckpointError(f"{path} is damaged: two of its tensors have one name")
    _check_places(tensors, path, int(reader.data_offset), int(reader.alignment))
    return Header(metadata, tensors)


def _tensor_of(field: gguf.ReaderField, path: Path, stamp: Stamp, data_start: int) -> tuple[str, GgufTensor]:
    sizes, (number,), (offset,) = (field.parts[index].tolist() for index in field.data[1:])
    if number not in GGML_QUANT_SIZES:
        raise CheckpointError(
            f"{field.name} of {path} has the type number {number}, which the gguf package does not know"
        )
    kind, shape = GGMLQuantizationType(number), tuple(reversed(sizes))
    block_weights, block_bytes = GGML_QUANT_SIZES[kind]
    if not 0 < len(shape) <= _MAX_DIMS or 0 in shape or shape[-1] % block_weights:
        raise CheckpointError(
            f"{path} is damaged: {field.name} cannot be {kind.name} of shape {shape[: _MAX_DIMS + 1]}"
        )
    nbytes = prod(shape) // block_weights * block_bytes
    return field.name, GgufTensor(kind, shape, path, data_start + offset, nbytes, stamp)


def _check_places(tensors: dict[str, GgufTensor], path: Path, data_start: int, alignment: int) -> None:
    """Tensors lie end to end, so a false size, type or offset shows as a gap or an overlap."""
    end, previous = data_start, "the header"
    for name, tensor in sorted(tensors.items(), key=lambda each: each[1].offset):
        if tensor.offset != end + -end % alignment:
            raise CheckpointError(f"{path} is damaged: {name} does not start where {previous} ends")
        end, previous = tensor.offset + tensor.nbytes, name
    size = path.stat().st_size
    if tensors and size < end:
        raise CheckpointError(f"{path} is cut short: it has {size:,} bytes, and {previous} would end at {end:,}")
    if size > end + alignment:
        raise CheckpointError(f"{path} is damaged: it has {size - end:,} bytes after {previous}")


class _CheckedReader(gguf.GGUFReader):
    """The package's reader believes any count and length, and takes seconds for a vocabulary."""

    def __init__(self, path: Path) -> None:
        self._path = path
        super().__init__(path)

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if self.byte_order != "I":
            raise CheckpointError(f"{self._path} is big-endian, which anyshard does not read")
        self._require_bytes(offset + int(count) * np.dtype(dtype).itemsize)
        return np.frombuffer(self.data, dtype, int(count), offset)

    def _require_bytes(self, end: int) -> None:
        if end > min(len(self.data), _MAX_HEADER_BYTES):
            raise CheckpointError(
                f"{self._path} is cut short or damaged: it has {len(self.data):,} bytes, "
                f"and its header would take {end:,}"
            )

    def _require_count(self, count: int, most: int, what: str) -> None:
        if count > most:
            raise CheckpointError(f"{self._path} is damaged: it claims {count:,} {what}, and the limit is {most:,}")

    def _build_fields(self, offs: int, count: int) -> int:
        self._require_count(count, _MAX_ENTRIES, "settings")
        return super()._build_fields(offs, count)

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[gguf.ReaderField]]:
        self._require_count(count, _MAX_ENTRIES, "tensors")
        return super()._build_tensor_info(offs, count)

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        self.tensor_fields = fields

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[GGUFValueType]]:
        """Takes an array at once, and not item by item."""
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        item_type = GGUFValueType(self._get(orig_offs, np.uint32)[0])
        count, start = int(self._get(orig_offs + 4, np.uint64)[0]), orig_offs + 12
        self._require_count(count, _MAX_ARRAY_LENGTH, "items in a list")
        if item_type is GGUFValueType.STRING:
            parts, end = self._strings(start, count)
        else:
            parts = [self._get(start, self.gguf_scalar_to_np[item_type], count)]
            end = start + parts[0].nbytes
        return end - orig_offs, parts, list(range(len(parts))), [GGUFValueType.ARRAY, item_type]

    def _strings(self, offset: int, count: int) -> tuple[list[Any], int]:
        header, strings = self.data[:_MAX_HEADER_BYTES].data, []
        for _ in range(count):
            start = offset + _LENGTH.size
            offset = start + _LENGTH.unpack_from(header, offset)[0] if start <= len(header) else start
            if offset > len(header):
                self._require_bytes(offset)
            strings.append(header[start:offset])
        return strings, offset
