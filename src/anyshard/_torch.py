"""Every use of torch's private interface, so that a new torch release has one file to check."""

import torch


def is_intercepted() -> bool:
    """Whether a compiler, a tracer, a transform or a dispatch mode must see each op."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )
