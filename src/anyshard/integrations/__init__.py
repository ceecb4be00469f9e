"""What lets other libraries train anyshard's models: peft, and transformers' Trainer."""

import warnings
from types import ModuleType

from torch import nn

from anyshard.hf.save_pretrained import transformers_models_in
from anyshard.integrations.router_loss import adapt_router_losses


def patch_peft(peft: ModuleType) -> None:
    try:
        from anyshard.integrations.peft_patches import apply_patches

        apply_patches()
    except (ImportError, AttributeError) as error:  # which must not stop a program that adapts no model of ours
        warnings.warn(
            f"peft {peft.__version__} cannot adapt anyshard's split or quantized layers: {error}", stacklevel=1
        )


def adapt_to_data_parallel(module: nn.Module, is_sharded: bool) -> None:
    adapt_router_losses(module)
    if is_sharded and transformers_models_in(module):
        from anyshard.hf.passes.adapting import adapt_to_sharding

        adapt_to_sharding(module)
