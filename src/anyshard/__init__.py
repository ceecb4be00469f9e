"""Any model, any number of ranks, any split: the same answer as one process."""

import importlib

# Each module is imported when one of its names is first used, as torch and transformers take seconds.
_PUBLIC = {
    "checkpoint": "CheckpointError Checkpoints load load_sharded save save_sharded",
    "distributed": "all_reduce init trace",
    "distributed.launch": "launch",
    "engine.llm": "LLM",
    "hf.parallelize": "parallelize",
    "hf.pretrained": "from_pretrained",
    "hf.quantize_model": "quantize",
    "integrations.trainer": "Trainer",
    "layout": "Partial Replicate Shard",
    "parallel.data": "DataParallel ShardSampler all_gather lockstep",
    "quant": "QuantizedLinear",
    "tensor": "ShardedTensor distribute from_dtensor implicit_replication register_rule replicate strict",
}

TYPE_CHECKING = False  # as `typing` has it, which would take most of this import's time
if TYPE_CHECKING:
    from anyshard.checkpoint import CheckpointError as CheckpointError
    from anyshard.checkpoint import Checkpoints as Checkpoints
    from anyshard.checkpoint import load as load
    from anyshard.checkpoint import load_sharded as load_sharded
    from anyshard.checkpoint import save as save
    from anyshard.checkpoint import save_sharded as save_sharded
    from anyshard.distributed import all_reduce as all_reduce
    from anyshard.distributed import init as init
    from anyshard.distributed import trace as trace
    from anyshard.distributed.launch import launch as launch
    from anyshard.engine.llm import LLM as LLM
    from anyshard.hf.parallelize import parallelize as parallelize
    from anyshard.hf.pretrained import from_pretrained as from_pretrained
    from anyshard.hf.quantize_model import quantize as quantize
    from anyshard.integrations.trainer import Trainer as Trainer
    from anyshard.layout import Partial as Partial
    from anyshard.layout import Replicate as Replicate
    from anyshard.layout import Shard as Shard
    from anyshard.parallel.data import DataParallel as DataParallel
    from anyshard.parallel.data import ShardSampler as ShardSampler
    from anyshard.parallel.data import all_gather as all_gather
    from anyshard.parallel.data import lockstep as lockstep
    from anyshard.quant import QuantizedLinear as QuantizedLinear
    from anyshard.tensor import ShardedTensor as ShardedTensor
    from anyshard.tensor import distribute as distribute
    from anyshard.tensor import from_dtensor as from_dtensor
    from anyshard.tensor import implicit_replication as implicit_replication
    from anyshard.tensor import register_rule as register_rule
    from anyshard.tensor import replicate as replicate
    from anyshard.tensor import strict as strict
else:
    _MODULES = {name: module for module, names in _PUBLIC.items() for name in names.split()}
    __all__ = sorted(_MODULES)

    def __dir__() -> list[str]:
        return __all__

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'anyshard' has no attribute {name!r}")
        globals()[name] = value = getattr(importlib.import_module(f"anyshard.{_MODULES[name]}"), name)
        return value
