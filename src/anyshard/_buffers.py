"""A tensor's memory as bytes, with no copy where it is contiguous and on the CPU."""

import ctypes
import mmap
import sys
from collections.abc import Iterable, Iterator

import torch
import xxhash
from torch import Tensor

SLAB_BYTES = 8 << 20
_HUGE_PAGE = 2 << 20
_MADV_POPULATE_WRITE = 23
_ANY_BYTES = ctypes.c_ubyte * (1 << 48)
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_DTYPES = {str(each).removeprefix("torch."): each for each in vars(torch).values() if isinstance(each, torch.dtype)}
_libc = ctypes.CDLL(None)


def dtype_named(name: str) -> torch.dtype:
    return _DTYPES[name]


def is_raw(tensor: Tensor) -> bool:
    """Whether the tensor's memory can be read and written as it is, in row-major order."""
    return tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def check_storage(tensor: Tensor) -> None:
    """Raises if the tensor's storage no longer holds its elements. torch's own copies would crash on it."""
    if not tensor.numel():
        return
    last = tensor.storage_offset() + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    if (last + 1) * tensor.element_size() > tensor.untyped_storage().nbytes():
        raise ValueError(f"a tensor of shape {tuple(tensor.shape)} has had its storage freed or resized")


def memory_of(tensor: Tensor) -> memoryview:
    """The bytes of a raw tensor. `numpy()` lacks some dtypes, and would stop the tensor from ever being resized."""
    if not (nbytes := tensor.nbytes):
        return memoryview(bytearray())
    check_storage(tensor)
    array = _ANY_BYTES.from_address(tensor.data_ptr())
    array.owner = tensor  # type: ignore[attr-defined]
    return memoryview(array).cast("B")[:nbytes]


def copyable(tensor: Tensor) -> Tensor:
    """The same memory, in a dtype that torch has copy kernels for."""
    return tensor if tensor.is_complex() or tensor.is_neg() else tensor.view(_INTEGERS[tensor.element_size()])


def slabs(tensor: Tensor) -> Iterator[Tensor]:
    """Views of a few MiB each that cover the tensor in row-major order."""
    if tensor.nbytes <= SLAB_BYTES:
        yield tensor
    elif rows := SLAB_BYTES // (tensor.nbytes // len(tensor)):
        yield from tensor.split(rows)
    else:
        for row in tensor:
            yield from slabs(row)


def bytes_of(tensor: Tensor) -> Iterator[memoryview]:
    """Yields any tensor's bytes in row-major order. Each piece is valid until the next is asked for."""
    if is_raw(tensor) or not tensor.numel():
        yield memory_of(tensor)
        return
    check_storage(tensor)
    source = copyable(tensor.detach())
    # Mapped, as malloc may keep such a buffer from each of many tensors.
    buffer = torch.frombuffer(mmap.mmap(-1, min(source.nbytes, SLAB_BYTES), mmap.MAP_PRIVATE), dtype=source.dtype)
    for slab in slabs(source):
        yield memory_of(buffer[: slab.numel()].view(slab.shape).copy_(slab))


def fingerprint(tensors: Iterable[Tensor]) -> int:
    """A 63-bit hash of the tensors' shapes, dtypes and values."""
    digest = xxhash.xxh3_64()
    for tensor in tensors:
        digest.update(repr((tensor.shape, tensor.dtype)).encode())
        for data in bytes_of(tensor):
            digest.update(data)
    return digest.intdigest() >> 1


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str = "cpu") -> Tensor:
    """An empty tensor to read into. Its pages cost nothing until data arrives, so a false size does no harm."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if sys.platform == "linux" and tensor.is_cpu and tensor.nbytes >= 2 * _HUGE_PAGE:
        # Most of a load's time is page faults, and huge pages have 512 times fewer.
        _advise(tensor.data_ptr(), tensor.nbytes, mmap.MADV_HUGEPAGE)
    return tensor


def release_freed_memory() -> None:
    """glibc keeps a freed tensor's pages while any later object lives, and seldom reuses them for an aligned one."""
    if sys.platform == "linux" and hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def prefault(data: memoryview) -> None:
    """Makes the pages of `data` present without writing to them, where the system can."""
    if sys.platform == "linux" and data:
        _advise(ctypes.addressof(ctypes.c_char.from_buffer(data)), len(data), _MADV_POPULATE_WRITE)


def _advise(address: int, nbytes: int, advice: int) -> None:
    if (skipped := -address % mmap.PAGESIZE) < nbytes:
        _libc.madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(nbytes - skipped), advice)
