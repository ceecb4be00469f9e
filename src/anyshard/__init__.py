"""Any model, any number of ranks, any split: the same answer as one process."""

import importlib
from typing import TYPE_CHECKING, Any

from anyshard.checkpoint import CheckpointError, Checkpoints, load, load_sharded, save, save_sharded
from anyshard.distributed import all_reduce, init, launch, trace
from anyshard.hf.quantize_model import quantize
from anyshard.integrations import watch_for_libraries
from anyshard.layout import Partial, Replicate, Shard
from anyshard.parallel.data import DataParallel, ShardSampler, all_gather, lockstep
from anyshard.quant import QuantizedLinear
from anyshard.tensor import (
    ShardedTensor,
    distribute,
    from_dtensor,
    implicit_replication,
    register_rule,
    replicate,
    strict,
)

if TYPE_CHECKING:
    from anyshard.engine.llm import LLM
    from anyshard.hf.parallelize import parallelize
    from anyshard.hf.pretrained import from_pretrained
    from anyshard.integrations.trainer import Trainer

__all__ = [
    "LLM",
    "CheckpointError",
    "Checkpoints",
    "DataParallel",
    "Partial",
    "QuantizedLinear",
    "Replicate",
    "Shard",
    "ShardSampler",
    "ShardedTensor",
    "Trainer",
    "all_gather",
    "all_reduce",
    "distribute",
    "from_dtensor",
    "from_pretrained",
    "implicit_replication",
    "init",
    "launch",
    "load",
    "load_sharded",
    "lockstep",
    "parallelize",
    "quantize",
    "register_rule",
    "replicate",
    "save",
    "save_sharded",
    "strict",
    "trace",
]

# transformers takes seconds to import, and only these need it.
_LAZY = {
    "LLM": "anyshard.engine.llm",
    "Trainer": "anyshard.integrations.trainer",
    "from_pretrained": "anyshard.hf.pretrained",
    "parallelize": "anyshard.hf.parallelize",
}

watch_for_libraries()


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(importlib.import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'anyshard' has no attribute {name!r}")
