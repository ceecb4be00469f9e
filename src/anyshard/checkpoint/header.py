"""The header of a file: a safetensors header that also proves itself whole."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import torch
import xxhash

from anyshard.layout import Shape

VERSION = 1
BLOCK_BYTES = 1 << 18
MOST_HEADER_BYTES = 100_000_000  # the safetensors library's own limit
CHECKSUMS = "__checksums__"
RESERVED = (CHECKSUMS, "__metadata__")

# The same in every version: the version, the header's length, and the checksum of all that follows them.
_OPENING = '{{"__metadata__":{{"anyshard":"{:04d} {:09d} {:016x}",'
_OPENING_PATTERN = re.compile(rb'\{"__metadata__":\{"anyshard":"(\d{4}) (\d{9}) ([0-9a-f]{16})",')
_OPENING_BYTES = len(_OPENING.format(0, 0, 0))

_CODES = {
    "BOOL": torch.bool, "U8": torch.uint8, "I8": torch.int8, "U16": torch.uint16, "I16": torch.int16,
    "U32": torch.uint32, "I32": torch.int32, "U64": torch.uint64, "I64": torch.int64, "F16": torch.float16,
    "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64, "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2,
}  # fmt: skip
_CODE_OF = {dtype: code for code, dtype in _CODES.items()}
_DTYPES = {str(value).removeprefix("torch."): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_MORE_CODES = {
    "F8_E8M0": torch.float8_e8m0fnu,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
}
_PACKED_CODES = ("F4", "F6_E2M3", "F6_E3M2")  # valid in safetensors, with elements of less than a byte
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
    """Whatever malformed data makes the code inside raise, the caller gets a CheckpointError."""
    try:
        yield
    except CheckpointError:
        raise
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise CheckpointError(f"{source} is damaged: its {part} is not valid ({error!r})") from None


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    return _DTYPES[name]


def checked_shape(sizes: Any) -> Shape:
    if type(sizes) is not list or not all(type(size) is int and size >= 0 for size in sizes):
        raise ValueError(f"bad shape {sizes}")
    if len(sizes) > 64 or prod(size or 1 for size in sizes) >> 59:
        raise ValueError("a shape is too large")
    return tuple(sizes)


class Entry(NamedTuple):
    dtype: torch.dtype
    shape: Shape
    start: int  # within the data
    nbytes: int
    first_block: int

    @property
    def blocks(self) -> int:
        return -(-self.nbytes // BLOCK_BYTES)


@dataclass
class Header:
    entries: dict[str, Entry]  # in the order of their data, without the checksums
    structure: Any  # None in a plain safetensors file, which has no checksums either
    data_start: int
    data_bytes: int
    blocks: int

    @property
    def is_verified(self) -> bool:
        return self.structure is not None

    @property
    def file_bytes(self) -> int:
        return self.data_start + self.data_bytes + 8 * self.blocks * self.is_verified


def encode_header(tensors: Iterable[tuple[str, torch.dtype, Shape]], structure: Any) -> bytes:
    """The start of a file whose data will follow in the order given."""
    table, retyped, at, blocks = {}, {}, 0, 0
    for name, dtype, shape in tensors:
        nbytes = prod(shape) * dtype.itemsize
        if dtype not in _CODE_OF:
            retyped[name], shape = dtype_name(dtype), (*shape, dtype.itemsize)
        table[name] = {"dtype": _CODE_OF.get(dtype, "U8"), "shape": shape, "data_offsets": (at, at + nbytes)}
        at, blocks = at + nbytes, blocks - (-nbytes // BLOCK_BYTES)
    table[CHECKSUMS] = {"dtype": "U8", "shape": (blocks, 8), "data_offsets": (at, at + 8 * blocks)}
    metadata = {"format": "pt", "dtypes": _compact(retyped), "structure": _compact([structure])}
    rest = f"{_compact(metadata)[1:]},{_compact(table)[1:]}".encode()
    rest += b" " * (-(_OPENING_BYTES + len(rest)) % 8)
    if (length := _OPENING_BYTES + len(rest)) > MOST_HEADER_BYTES:
        raise ValueError(f"names and plain values take {length:,} bytes, and the limit is {MOST_HEADER_BYTES:,}")
    opening = _OPENING.format(VERSION, length, xxhash.xxh3_64_intdigest(rest, seed=VERSION))
    return length.to_bytes(8, "little") + opening.encode() + rest


def _compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def read_header(read: Callable[[int], bytes], source: str) -> Header:
    """`read` returns fewer bytes than asked for only at the end."""

    def exactly(count: int) -> bytes:
        if len(data := read(count)) < count:
            raise CheckpointError(f"{source} is cut short, within its header")
        return data

    if not (first := read(1)):
        raise EOFError(f"{source} has no more objects")
    first += exactly(7)
    length = int.from_bytes(first, "little")
    if not 2 <= length <= MOST_HEADER_BYTES:
        kind = next((kind for start, kind in _OTHER_FORMATS.items() if first.startswith(start)), None)
        raise CheckpointError(
            f"{source} is {kind}" if kind
            else f"{source} is damaged or not a checkpoint: its header claims {length:,} bytes, "
            f"and the limit is {MOST_HEADER_BYTES:,}"
        )  # fmt: skip
    text = exactly(min(length, _OPENING_BYTES))
    opening = _OPENING_PATTERN.fullmatch(text)
    if opening and int(opening[2]) != length:
        raise CheckpointError(f"{source} is damaged: the two copies of its header's length differ")
    rest = exactly(length - len(text))
    if opening and xxhash.xxh3_64_intdigest(rest, seed=int(opening[1])) != int(opening[3], 16):
        raise CheckpointError(f"{source} is damaged: its header does not match its checksum")
    if opening and int(opening[1]) > VERSION:
        raise CheckpointError(
            f"{source} has format version {int(opening[1])}, and this anyshard reads up to {VERSION}: upgrade it"
        )
    with parsing(source, "header"):
        return _parse(json.loads((text + rest).decode()), 8 + length, source, is_ours=bool(opening))


def _parse(table: dict[str, Any], data_start: int, source: str, is_ours: bool) -> Header:
    metadata = table.pop("__metadata__", None) or {}
    # With its opening damaged, one of our files must not pass for a plain one.
    if not is_ours and CHECKSUMS in table:
        raise ValueError("it has checksums, but no version")
    trailer = table.pop(CHECKSUMS) if is_ours else None
    retyped = json.loads(metadata["dtypes"]) if is_ours else {}
    entries, at, blocks, codes = {}, 0, 0, _CODES | _MORE_CODES
    for name, info in sorted(table.items(), key=lambda item: item[1]["data_offsets"]):
        if info["dtype"] in _PACKED_CODES:
            raise CheckpointError(f"{source} holds {name} as {info['dtype']}, which anyshard cannot read")
        dtype, shape = codes[info["dtype"]], checked_shape(info["shape"])
        if name in retyped:
            dtype, shape = dtype_named(retyped[name]), shape[:-1]
        entry = entries[name] = Entry(dtype, shape, at, prod(shape) * dtype.itemsize, blocks)
        if info["data_offsets"] != [at, at + entry.nbytes] or dtype_name(dtype).startswith("q"):
            raise ValueError(f"{name} does not lie where it should")
        at, blocks = at + entry.nbytes, blocks + entry.blocks
    if is_ours and trailer != {"dtype": "U8", "shape": [blocks, 8], "data_offsets": [at, at + 8 * blocks]}:
        raise ValueError("the checksums do not cover the data")
    structure = json.loads(metadata["structure"])[:1] if is_ours else None
    return Header(entries, structure, data_start, at, blocks)
