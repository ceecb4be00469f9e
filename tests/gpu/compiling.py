"""Compiles the Triton kernels for GPUs that are not there, and checks that they would fit.

It runs as a program, as the tests' own process may have Triton's interpreter: `python -m tests.gpu.compiling [--all]`.
"""

import itertools
import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from anyshard.quant import gpu
from anyshard.quant.gpu import tiling
from tests.gpu.weights import FORMS, random_weight

GPUS = {80: tiling.Gpu(8, 108, 163 << 10), 86: tiling.Gpu(8, 84, 99 << 10), 90: tiling.Gpu(9, 132, 227 << 10)}


def compile_kernels(architecture, form, rows):
    """Those of the plain product, and for one row also those of the grouped product and of the gradient."""

    def compile_only(function, *args, warmup, **kwargs):
        kernel = run(function, *args, warmup=True, **kwargs)
        print(architecture, form, rows, kernel.name, kernel.metadata.shared, flush=True)
        assert kernel.asm["cubin"] and kernel.metadata.shared <= GPUS[architecture].shared_bytes, kernel.metadata
        if architecture == 90 and kernel.name == "multiply_tiles":  # or it would be right, and far slower
            assert kernel.asm["ptx"].count("shfl.sync") < 8, "the weights change threads"
            assert "local_alloc %" not in kernel.asm["ttgir"], "the weights pass through shared memory as floats"

    driver, run = mock.Mock(get_current_device=lambda: architecture, get_current_stream=lambda _: 0), JITFunction.run
    driver.get_current_target = lambda: GPUTarget("cuda", architecture, 32)
    triton.runtime.driver.set_active(driver)
    gpu.entry_points._plan.cache_clear()
    weights, x = random_weight(256, 2048, form, experts=2, rotated=True), torch.empty(rows, 2048, dtype=torch.bfloat16)
    with (
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.object(tiling, "gpu_of", lambda _: GPUS[architecture]),
    ):
        gpu.multiply(x, weights.expert(0), None)
        if rows == 1:
            gpu.multiply_grouped(x, weights, *torch.zeros(2, 8, dtype=torch.int64))
            gpu.times_weight(torch.zeros(1, 256), weights.expert(0))


if __name__ == "__main__":
    usual = [(80, (4, 32, False), 64), (90, ("trellis", 4), 1), (90, ("trellis", 4), 512)]
    for case in itertools.product(GPUS, FORMS, (1, 64, 512)) if "--all" in sys.argv else usual:
        compile_kernels(*case)
