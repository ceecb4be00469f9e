"""Chooses how a product is divided among a GPU's programs."""

import functools
from typing import Any, NamedTuple

import torch
import triton

from anyshard.quant.format import QuantFormat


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
    blocks: int  # of each step along the columns
    splits: int  # the programs that share a tile's columns
    warps: int
    stages: int  # the steps whose loads are under way at once


def choose_tiling(quant_format: QuantFormat, rows: int, gpu: Gpu) -> Tiling:
    if rows <= 64:
        return Tiling(max(16, triton.next_power_of_2(rows)), 64, 4, 4, 4, 4)
    return Tiling(256 if rows > 128 else 128, 128, 2, 1, 8, 4)
