"""transformers' Trainer, with the results of one process."""

import importlib.util
from typing import TYPE_CHECKING

from anyshard._extras import require_extra

if TYPE_CHECKING or importlib.util.find_spec("accelerate"):
    from anyshard.integrations.trainer.training import Trainer
else:  # `from anyshard import *` must work without it

    class Trainer:
        def __init__(self, *args: object, **kwargs: object) -> None:
            require_extra("train", "anyshard.Trainer", "accelerate")


__all__ = ["Trainer"]
