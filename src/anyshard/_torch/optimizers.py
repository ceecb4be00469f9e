"""Optimizers and gradient scaling."""

import sys
from typing import Any

import torch
from torch import Tensor

adam_module: Any = sys.modules[torch.optim.Adam.__module__]
unscale_gradients = torch._amp_foreach_non_finite_check_and_unscale_


def allow_foreach(kind: type[Tensor]) -> None:
    """Lets optimizers and gradient clipping give this subclass to their foreach and fused kernels."""
    from torch.optim import optimizer
    from torch.utils import _foreach_utils

    optimizer._foreach_supported_types.append(kind)
    _foreach_utils._foreach_supported_types.append(kind)
