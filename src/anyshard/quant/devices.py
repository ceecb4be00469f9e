"""Which devices the Triton kernels serve."""

import functools
from importlib.util import find_spec
from typing import Any

import torch


@functools.cache
def triton_kernels(device: torch.device) -> Any:
    """The `gpu` package, or None unless this is an NVIDIA GPU from Ampere on, and Triton is installed."""
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    if not is_nvidia or torch.cuda.get_device_capability(device) < (8, 0) or not find_spec("triton"):
        return None
    from anyshard.quant import gpu

    return gpu
