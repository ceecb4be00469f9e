"""Applies patches when the first object that needs them is made. No import does.

The patches live in the packages above, so they are named here and not imported.
"""

import functools
import pkgutil
import threading
from collections.abc import Callable

import wrapt
from torch import nn

from anyshard._torch.compiler import never_compiled


def once(patch: Callable[[], None]) -> Callable[[], None]:
    """Unlike with `functools.cache`, a second thread waits for the first call to end."""
    lock, is_applied = threading.Lock(), False

    @functools.wraps(patch)
    @never_compiled
    def apply() -> None:
        nonlocal is_applied
        if not is_applied:
            with lock:
                if not is_applied:
                    patch()
                    is_applied = True

    return apply


@once
def patch_peft() -> None:
    """Now, or when the program imports it, which takes seconds."""
    wrapt.register_post_import_hook("anyshard.integrations:patch_peft", "peft")


@once
def patch_for_sharded_tensors() -> None:
    pkgutil.resolve_name("anyshard.tensor.patches:patch_torch")()
    patch_peft()


@once
def patch_for_quantized_layers() -> None:
    wrapt.register_post_import_hook("anyshard.hf.save_pretrained:patch_transformers", "transformers.modeling_utils")
    patch_peft()


def patch_for_data_parallel(module: nn.Module, is_sharded: bool) -> None:
    pkgutil.resolve_name("anyshard.integrations:adapt_to_data_parallel")(module, is_sharded)
