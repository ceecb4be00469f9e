"""What lets other libraries train anyshard's models: peft, and transformers' Trainer."""

import warnings
from types import ModuleType

import wrapt
from torch import nn

from anyshard.hf.save_pretrained import transformers_models_in
from anyshard.integrations.router_loss import adapt_router_losses
from anyshard.parallel.data import after_sharding, after_wrapping


def watch_for_libraries() -> None:
    """Those libraries take seconds to import, so each is adapted only once the program itself uses it."""
    wrapt.register_post_import_hook(_adapt_peft, "peft")
    after_wrapping.append(adapt_router_losses)
    after_sharding.append(_adapt_transformers_models)


def _adapt_peft(peft: ModuleType) -> None:
    try:
        from anyshard.integrations.peft_patches import patch_peft

        patch_peft()
    except (ImportError, AttributeError) as error:  # which must not stop a program that has no model of ours
        warnings.warn(
            f"peft {peft.__version__} cannot adapt anyshard's split or quantized layers: {error}", stacklevel=1
        )


def _adapt_transformers_models(module: nn.Module) -> None:
    if transformers_models_in(module):
        from anyshard.hf.passes.adapting import adapt_to_sharding

        adapt_to_sharding(module)
