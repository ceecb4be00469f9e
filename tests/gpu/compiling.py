"""Compiles the Triton kernels for GPUs that are not there, and checks that they would fit.

It runs as a program, as the tests' own process may have Triton's interpreter: `python -m tests.gpu.compiling [--all]`.
"""

import itertools
import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from anyshard.quant import PackedWeight
from anyshard.quant.gpu import entry_points, launching, tiling
from tests.gpu.weights import FORMS, random_weight

GPUS = {80: tiling.Gpu(8, 108, 163 << 10), 86: tiling.Gpu(8, 84, 99 << 10), 90: tiling.Gpu(9, 132, 227 << 10)}


def compile_products(architecture, form, rows):
    def compile_only(launch, *tensors):
        kernel = launch.kernel.warmup(*tensors, grid=launch.grid, **launch.arguments)
        assert kernel.asm["cubin"] and kernel.metadata.shared <= GPUS[architecture].shared_bytes, kernel.metadata
        print(architecture, form, rows, kernel.name, kernel.metadata.shared, flush=True)

    driver = mock.Mock(get_current_device=lambda: architecture, get_current_stream=lambda _: 0)
    driver.get_current_target = lambda: GPUTarget("cuda", architecture, 32)
    triton.runtime.driver.set_active(driver)
    entry_points._plan.cache_clear()
    weight, x = PackedWeight.empty(random_weight(256, 2048, form, rotated=True).format), torch.empty(rows, 2048)
    with (
        mock.patch.object(launching.Launch, "__call__", compile_only),
        mock.patch.object(tiling, "gpu_of", lambda _: GPUS[architecture]),
    ):
        entry_points.multiply(x.bfloat16(), weight, None)


if __name__ == "__main__":
    usual = [(80, (4, 32, False), 1), (90, (4, 32, False), 512)]
    for case in itertools.product(GPUS, FORMS, (1, 64, 512)) if "--all" in sys.argv else usual:
        compile_products(*case)
