"""Chooses how a product is divided among a GPU's programs."""

import functools
from typing import Any, NamedTuple

import torch
import triton

from anyshard.quant.gpu.unpacking import BLOCKS
from anyshard.spec.quant_format import QuantFormat
from anyshard.spec.schemes import TRELLIS

_FEW_ROWS = 64
_PROGRAMS_EACH = 3  # on one multiprocessor
_MOST_SPLITS = 8


class Gpu(NamedTuple):
    capability: int  # the major version
    multiprocessors: int
    shared_bytes: int  # that one program may have


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    found: Any = torch.cuda.get_device_properties(device)
    return Gpu(found.major, found.multi_processor_count, found.shared_memory_per_block_optin)


class Tiling(NamedTuple):
    rows: int
    channels: int
    splits: int  # the programs that share a tile's columns
    warps: int
    stages: int  # the steps whose loads are under way at once


def choose_tiling(quant_format: QuantFormat, rows: int, gpu: Gpu) -> Tiling:
    """A few rows are bound by memory, so the columns are split until every multiprocessor has loads under way."""
    if rows > _FEW_ROWS:
        tile = Tiling(256 if rows > 128 and gpu.capability == 9 else 128, 128, 1, 8, 3)
    else:
        tile = Tiling(max(16, triton.next_power_of_2(rows)), 64, 1, 4, 4)
    while tile.stages > 2 and _shared_bytes(tile, quant_format) > gpu.shared_bytes:
        tile = tile._replace(stages=tile.stages - 1)
    if rows > _FEW_ROWS:
        return tile
    wanted = triton.cdiv(_PROGRAMS_EACH * gpu.multiprocessors, triton.cdiv(quant_format.n, tile.channels))
    worthwhile = quant_format.blocks // (BLOCKS.value * tile.stages)
    return tile._replace(splits=triton.next_power_of_2(max(1, min(wanted, worthwhile, _MOST_SPLITS))))


def _shared_bytes(tile: Tiling, quant_format: QuantFormat) -> int:
    """A bound. For each block of a stage, a row takes 64 bytes, and a channel its words and up to four scales."""
    words = quant_format.bits + 3 * (quant_format.scheme == TRELLIS)  # some are the block before's
    return BLOCKS.value * (tile.stages * 64 * tile.rows + (tile.stages - 1) * (4 * words + 8) * tile.channels)
