"""Lets transformers and accelerate take each rank for the only process, which has the batches of all.

So they count steps, order samples, schedule and log as one process does, and never add DDP or repeat a sample.
Only the collator knows better: it keeps this rank's part of each batch.
"""

import copy
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from accelerate import Accelerator, PartialState
from accelerate.data_loader import prepare_data_loader
from accelerate.utils import DistributedType
from torch.utils.data import DataLoader
from transformers import TrainingArguments

from anyshard.distributed import MeshContext, world_context
from anyshard.layout import apportion, check_shares

_REFUSED_ARGUMENTS = ("deepspeed", "fsdp", "parallelism_config", "auto_find_batch_size", "torch_compile")
# These decide which steps run, on what, and with what result, so they may not differ between ranks.
_DECIDING_ARGUMENTS = (
    "per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps", "max_steps",
    "num_train_epochs", "data_seed", "dataloader_drop_last", "train_sampling_strategy", "ignore_data_skip",
    "learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "weight_decay", "max_grad_norm",
    "optim", "optim_args", "adam_beta1", "adam_beta2", "adam_epsilon", "bf16", "fp16", "label_smoothing_factor",
    "eval_on_start", "metric_for_best_model", "greater_is_better", "load_best_model_at_end", "save_only_model",
)  # fmt: skip


@dataclass
class BatchShares:
    """Each rank's part of a batch."""

    training: Sequence[float]
    evaluation: Sequence[float]


def as_one_process(
    given: TrainingArguments, context: MeshContext, batch_shares: Sequence[float] | None
) -> tuple[TrainingArguments, BatchShares]:
    """A copy of the arguments, whose batch sizes are those of all ranks together. Every rank calls this."""
    args, world = copy.copy(given), world_context()
    with world.shared_errors():
        _check_arguments(args, world.size)
        batch_shares = None if batch_shares is None else check_shares(batch_shares, context.size)
    args.data_seed = args.seed if args.data_seed is None else args.data_seed
    args.eval_use_gather_object = False  # the ranks' results are joined before the loop sees them
    is_total = args.accelerator_config.split_batches  # type: ignore[union-attr]
    shares = []
    for name in ("per_device_train_batch_size", "per_device_eval_batch_size"):
        sizes = context.all_gather_json(getattr(args, name))
        setattr(args, name, sizes[context.rank] if is_total else sum(sizes))
        shares.append(check_shares(batch_shares or sizes, context.size))
    args.accelerator_config = replace(args.accelerator_config, split_batches=True)  # type: ignore[type-var]
    deciding = {name: repr(getattr(args, name, None)) for name in _DECIDING_ARGUMENTS}
    world.require_same_entries("the Trainer", deciding | {"the batch's shares": shares})

    args.distributed_state, args._n_gpu = _state_of_one_process(world.rank), min(1, args.n_gpu)
    return args, BatchShares(*shares)


def _state_of_one_process(rank: int) -> PartialState:
    """A copy of accelerate's, whose instances all share one state that the program's other code may rely on.

    It keeps the rank's number, so that only the first writes and prints.
    """
    state = object.__new__(PartialState)
    vars(state).update(vars(PartialState()), distributed_type=DistributedType.NO, num_processes=1)
    vars(state).update(process_index=rank, local_process_index=int(os.environ.get("LOCAL_RANK", rank)))
    return state


def _check_arguments(args: TrainingArguments, ranks: int) -> None:
    for name in _REFUSED_ARGUMENTS:
        if getattr(args, name, None):
            raise ValueError(f"anyshard.Trainer does not take the argument {name}")
    if getattr(args, "train_sampling_strategy", None) == "batch_rebalance":
        raise ValueError("anyshard.Trainer does not take batch_rebalance: give batch_shares")
    if not args.dataloader_in_order:
        raise ValueError("the ranks must have the same batch at each step, so dataloader_in_order must be on")
    if args.optim.endswith(("lomo", "_layerwise")):
        raise ValueError("anyshard.Trainer does not take an optim that steps within the backward pass")
    if args.enable_jit_checkpoint and ranks > 1:
        raise ValueError("enable_jit_checkpoint would let each rank save at a moment of its own: use save_steps")


class OneProcessAccelerator(Accelerator):  # type: ignore[misc]
    distributed_type = DistributedType.NO
    num_processes = 1

    def prepare_data_loader(self, data_loader: DataLoader[Any], device_placement: bool | None = None, **_: Any) -> Any:
        return prepare_data_loader(
            data_loader,
            self.device,
            num_processes=1,
            process_index=0,
            put_on_device=True,
            dispatch_batches=False,
            use_seedable_sampler=self.use_seedable_sampler,
            data_seed=self.dataloader_config.data_seed,
            non_blocking=self.non_blocking,
        )

    def gather(self, tensor: Any) -> Any:
        return tensor

    def pad_across_processes(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return tensor


def keep_own_part(loader: Any, shares: Sequence[float], rank: int) -> None:
    """Makes a loader of whole batches give only this rank's samples."""
    plain = getattr(loader, "base_dataloader", loader)  # within accelerate's wrapper
    if len(shares) == 1 or isinstance(getattr(plain, "collate_fn", None), _OwnPartCollator):
        return
    if not isinstance(plain, DataLoader) or plain.batch_sampler is None:
        raise ValueError(
            "to divide its batches, anyshard.Trainer needs a DataLoader with a batch_size or a batch_sampler"
        )
    plain.collate_fn = _OwnPartCollator(plain.collate_fn, shares, rank)


@dataclass
class _OwnPartCollator:
    """Collates this rank's samples of a batch. If it has none, the result is an empty dict."""

    collate: Callable[[list[Any]], Any]
    shares: Sequence[float]
    rank: int

    def __call__(self, samples: list[Any]) -> Any:
        counts = apportion(len(samples), self.shares)
        start = sum(counts[: self.rank])
        own = samples[start : start + counts[self.rank]]
        return self.collate(own) if own else {}
