"""The header of a file: a safetensors header that also holds a format version and its own checksum."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple, TypeAlias

import xxhash

from anyshard.layout import Shape

Json: TypeAlias = "bool | int | float | str | Sequence[Json] | Mapping[str, Json] | None"
DType: TypeAlias = Any  # torch's, or any other with its name and an `itemsize`

VERSION = 1
CHUNK_BYTES = 1 << 18
CHECKSUM_BYTES = 8
MAX_HEADER_BYTES = 100_000_000  # the safetensors library's own limit
CHECKSUMS = "__checksums__"
RESERVED = (CHECKSUMS, "__metadata__")  # names that no saved tensor may have

_LENGTH_BYTES = 8  # a file starts with its header's length
_MAX_DIMS = 64
_MAX_ELEMENTS = (1 << 59) - 1  # so that the size in bytes fits an int64 for every dtype

# In every version, the header opens with the version, the header's length, and the checksum of all that follows them.
_OPENING = '{{"__metadata__":{{"anyshard":"{:04d} {:09d} {:016x}",'
_OPENING_PATTERN = re.compile(rb'\{"__metadata__":\{"anyshard":"(\d{4}) (\d{9}) ([0-9a-f]{16})",')
_OPENING_BYTES = len(_OPENING.format(0, 0, 0))

# The safetensors dtype codes that are written. Any other dtype is stored as bytes.
_CODES = {
    "BOOL": "bool",
    "U8": "uint8",
    "I8": "int8",
    "U16": "uint16",
    "I16": "int16",
    "U32": "uint32",
    "I32": "int32",
    "U64": "uint64",
    "I64": "int64",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_CODE_OF = {dtype: code for code, dtype in _CODES.items()}
_PACKED_CODES = ("F4", "F6_E2M3", "F6_E3M2")  # valid in safetensors, with elements of less than a byte
# The first bytes of files that are often mistaken for checkpoints, and what to tell the user.
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, such as torch.save writes. Read it with torch.load",
    b"\x80\x02\x8a\x0al\xfc\x9cF": "a pickle from an old torch.save. Read it with torch.load",
    b"version ": "a Git LFS pointer, not the file itself. Fetch it with git lfs pull",
    b"\x1f\x8b\x08": "compressed with gzip. Give load what gzip.open returns",
    b"GGUF": "a GGUF file",
}


class CheckpointError(ValueError):
    """A checkpoint is damaged, cut short, or not one that this version can read."""


@contextmanager
def parsing(source: str, part: str) -> Iterator[None]:
    """Turns any error that malformed data causes inside the block into a CheckpointError."""
    try:
        yield
    except CheckpointError:
        raise
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise CheckpointError(f"{source} is damaged: its {part} is not valid ({error!r})") from None


def dtype_name(dtype: DType) -> str:
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")


def is_quantized_dtype(dtype: DType) -> bool:
    """Whether this is one of torch's quantized dtypes, such as qint8. They are stored as plain integers."""
    return dtype_name(dtype).startswith("q")


def checked_shape(sizes: object) -> Shape:
    """Converts sizes that were read from a file to a shape, and raises ValueError if they are not one."""
    if type(sizes) is not list or not all(type(size) is int and size >= 0 for size in sizes):
        raise ValueError(f"bad shape {sizes}")
    if len(sizes) > _MAX_DIMS or prod(size or 1 for size in sizes) > _MAX_ELEMENTS:
        raise ValueError("a shape is too large")
    return tuple(sizes)


def _chunk_count(nbytes: int) -> int:
    return (nbytes + CHUNK_BYTES - 1) // CHUNK_BYTES


class Entry(NamedTuple):
    """Describes one stored tensor, and where its bytes and its checksums lie."""

    dtype: DType
    shape: Shape
    start: int  # in bytes, from the start of the data
    nbytes: int
    first_chunk: int  # counted over all the file's tensors

    @property
    def chunks(self) -> int:
        return _chunk_count(self.nbytes)


@dataclass
class Header:
    """A header that has been read and checked."""

    entries: dict[str, Entry]  # in the order of their data, without the checksums
    structure: Sequence[Json] | None  # a list of one node, or None in a plain safetensors file
    data_start: int
    data_bytes: int
    chunks: int

    @property
    def is_verified(self) -> bool:
        """Whether the file has checksums, which a plain safetensors file does not."""
        return self.structure is not None

    @property
    def checksum_bytes(self) -> int:
        return CHECKSUM_BYTES * self.chunks if self.is_verified else 0

    @property
    def file_bytes(self) -> int:
        return self.data_start + self.data_bytes + self.checksum_bytes


def encode_header(tensors: Iterable[tuple[str, DType, Shape]], structure: Json, alignment: int = 8) -> bytes:
    """Returns the bytes that start a file, given each tensor's name, dtype and shape in the order of the data."""
    table: dict[str, Json] = {}
    true_dtypes = {}  # of the tensors that are stored as bytes
    offset = chunks = 0
    for name, dtype, shape in tensors:
        nbytes = prod(shape) * dtype.itemsize
        if dtype_name(dtype) not in _CODE_OF:
            true_dtypes[name] = dtype_name(dtype)
            shape = (*shape, dtype.itemsize)
        table[name] = {
            "dtype": _CODE_OF.get(dtype_name(dtype), "U8"),
            "shape": shape,
            "data_offsets": (offset, offset + nbytes),
        }
        offset += nbytes
        chunks += _chunk_count(nbytes)
    table[CHECKSUMS] = _checksums_info(offset, chunks)
    metadata = {"format": "pt", "dtypes": _compact(true_dtypes), "structure": _compact([structure])}

    # The opening has the left braces of both objects.
    rest = f"{_compact(metadata)[1:]},{_compact(table)[1:]}".encode()
    padding = -(_LENGTH_BYTES + _OPENING_BYTES + len(rest)) % alignment
    rest += b" " * padding
    length = _OPENING_BYTES + len(rest)
    if length > MAX_HEADER_BYTES:
        raise ValueError(f"names and plain values take {length:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
    opening = _OPENING.format(VERSION, length, xxhash.xxh3_64_intdigest(rest, seed=VERSION))
    return length.to_bytes(_LENGTH_BYTES, "little") + opening.encode() + rest


def _checksums_info(data_bytes: int, chunks: int) -> Json:
    """Returns the header's description of the tensor of checksums, which follows the data."""
    offsets = [data_bytes, data_bytes + CHECKSUM_BYTES * chunks]
    return {"dtype": "U8", "shape": [chunks, CHECKSUM_BYTES], "data_offsets": offsets}


def _compact(value: Json) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


class _Opening(NamedTuple):
    """The fields that start the header of an anyshard file. A plain safetensors file has none."""

    version: int
    header_bytes: int
    checksum: int


def read_header(read: Callable[[int], bytes], source: str, dtype_named: Callable[[str], DType]) -> Header:
    """Reads and checks the next header. `read` may return fewer bytes than asked for only at the end of the data."""

    def read_exactly(count: int) -> bytes:
        data = read(count)
        if len(data) < count:
            raise CheckpointError(f"{source} is cut short, within its header")
        return data

    first_byte = read(1)
    if not first_byte:
        raise EOFError(f"{source} has no more objects")
    length = _checked_length(first_byte + read_exactly(_LENGTH_BYTES - 1), source)
    start = read_exactly(min(length, _OPENING_BYTES))
    opening = _parse_opening(start)
    if opening is not None and opening.header_bytes != length:
        raise CheckpointError(f"{source} is damaged: the two copies of its header's length differ")
    rest = read_exactly(length - len(start))
    if opening is not None:
        if xxhash.xxh3_64_intdigest(rest, seed=opening.version) != opening.checksum:
            raise CheckpointError(f"{source} is damaged: its header does not match its checksum")
        if opening.version > VERSION:
            raise CheckpointError(
                f"{source} has format version {opening.version}, and this anyshard reads up to {VERSION}: upgrade it"
            )
    with parsing(source, "header"):
        table = json.loads((start + rest).decode())
        return _parse_table(table, _LENGTH_BYTES + length, source, dtype_named, is_ours=opening is not None)


def _checked_length(first_bytes: bytes, source: str) -> int:
    """Returns the header's length. If that is impossible, the error says what kind of file this may be instead."""
    length = int.from_bytes(first_bytes, "little")
    if len("{}") <= length <= MAX_HEADER_BYTES:
        return length
    for signature, kind in _OTHER_FORMATS.items():
        if first_bytes.startswith(signature):
            raise CheckpointError(f"{source} is {kind}")
    raise CheckpointError(
        f"{source} is damaged or not a checkpoint: its header claims {length:,} bytes, "
        f"and the limit is {MAX_HEADER_BYTES:,}"
    )


def _parse_opening(text: bytes) -> _Opening | None:
    match = _OPENING_PATTERN.fullmatch(text)
    if match is None:
        return None
    return _Opening(version=int(match[1]), header_bytes=int(match[2]), checksum=int(match[3], 16))


def _parse_table(
    table: dict[str, Any], data_start: int, source: str, dtype_named: Callable[[str], DType], is_ours: bool
) -> Header:
    """Builds a header from its JSON, and checks that the tensors lie end to end."""
    metadata = table.pop("__metadata__", None) or {}
    # With its opening damaged, one of our files must not pass for a plain one.
    if not is_ours and CHECKSUMS in table:
        raise ValueError("it has checksums, but no version")
    checksums_info = table.pop(CHECKSUMS) if is_ours else None
    true_dtypes = json.loads(metadata["dtypes"]) if is_ours else {}
    entries = {}
    offset = chunks = 0
    for name, info in sorted(table.items(), key=lambda item: item[1]["data_offsets"]):
        if info["dtype"] in _PACKED_CODES:
            raise CheckpointError(f"{source} holds {name} as {info['dtype']}, which anyshard cannot read")
        dtype = dtype_named(_CODES[info["dtype"]])
        shape = checked_shape(info["shape"])
        if name in true_dtypes:
            dtype = dtype_named(true_dtypes[name])
            shape = shape[:-1]  # the last dim counts an element's bytes
        entry = Entry(dtype, shape, start=offset, nbytes=prod(shape) * dtype.itemsize, first_chunk=chunks)
        if info["data_offsets"] != [offset, offset + entry.nbytes] or is_quantized_dtype(dtype):
            raise ValueError(f"{name} does not lie where it should")
        entries[name] = entry
        offset += entry.nbytes
        chunks += entry.chunks
    if is_ours and checksums_info != _checksums_info(offset, chunks):
        raise ValueError("the checksums do not cover the data")
    structure = json.loads(metadata["structure"])[:1] if is_ours else None
    return Header(entries, structure, data_start, data_bytes=offset, chunks=chunks)
