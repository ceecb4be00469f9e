"""Writes a Trainer's checkpoints as sharded directories, which load on any ranks."""

import os
import random
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from transformers.trainer import SCHEDULER_NAME, TRAINING_ARGS_NAME
from transformers.trainer_utils import rotate_checkpoints
from transformers.utils import SAFE_WEIGHTS_NAME

from anyshard.checkpoint import CheckpointError, Checkpoints, load_sharded, save
from anyshard.checkpoint.manifest import Manifest
from anyshard.checkpoint.series import begin_checkpoint
from anyshard.checkpoint.structure import decode
from anyshard.distributed import MeshContext, world_context
from anyshard.distributed.generators import generators_of
from anyshard.hf.requantizing import FormatSettings, restore_settings, settings_of
from anyshard.integrations.trainer.predictions import gather_objects
from anyshard.parallel.data import DataParallel, is_data_shard, replica_of
from anyshard.quant import PackedModule, has_quantized_weights
from anyshard.tensor import ShardedTensor

_VERSION = 2
_LIKELY_IN_VERSION_1 = FormatSettings(32, None)  # the default when those were written, which do not record it


class SavingTrainer(transformers.Trainer):
    """The part of `anyshard.Trainer` that saves and loads."""

    model: Any
    _context: MeshContext  # of the ranks that divide the batch
    _parallel: DataParallel

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """With `resume_from_checkpoint=True`, it goes on from the newest checkpoint that verifies.

        If there is none it starts afresh, so one call serves a run's first start and its restarts.
        """
        is_bare = isinstance(self.model, transformers.PreTrainedModel) and not _has_adapters(self.model)
        if is_bare and has_quantized_weights(self.model):
            raise ValueError("quantized weights cannot be trained: add an adapter, with peft.get_peft_model")
        if resume_from_checkpoint is True:
            try:
                resume_from_checkpoint = Checkpoints(str(self.args.output_dir)).latest()
            except CheckpointError:
                _refuse_checkpoints_of_transformers(Path(str(self.args.output_dir)))
                raise
            if resume_from_checkpoint is None and self.is_world_process_zero():
                warnings.warn(f"{self.args.output_dir} has no checkpoint of anyshard's: starting afresh", stacklevel=2)
        return super().train(os.fspath(resume_from_checkpoint) if resume_from_checkpoint else None, *args, **kwargs)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        """transformers writes its small files first, so a folder that has our manifest is complete.

        Only then is it uploaded, and are older ones deleted.
        """
        world, run = world_context(), self._get_output_dir(trial)
        folder = str(begin_checkpoint(Path(run), self.state.global_step))
        limit, self.args.save_total_limit = self.args.save_total_limit, None
        try:
            with self._context.reporting_failure():
                super()._save_checkpoint(model, trial)
        finally:
            self.args.save_total_limit = limit
        settings = settings_of(self.model)
        state = {"version": _VERSION, "model": self._model_state(), "quantizing": settings and list(settings)}
        if not self.args.save_only_model:
            state |= self._optimizer_state() | {"generators": _gather_generators(self._context)}
            state["dropout"] = replica_of(self._parallel).dropout.state()
        Checkpoints(run, keep=None).save(state, self.state.global_step)
        with world.shared_errors():
            if self.args.push_to_hub:
                super()._push_from_checkpoint(folder)
            if world.rank == 0:
                rotate_checkpoints(run, limit, self.state.best_model_checkpoint, use_mtime=True)

    def _model_state(self) -> Any:
        """Under peft, or in a quantized model, what training cannot change is left to the model's own files."""
        if not _has_adapters(self.model) and not has_quantized_weights(self.model):
            return self.model
        state = self.model.state_dict(keep_vars=True)
        return {name: tensor.detach() for name, tensor in state.items() if self._belongs_to_the_run(name, tensor)}

    def _belongs_to_the_run(self, name: str, tensor: Tensor) -> bool:
        is_of_an_adapter = any(part in getattr(self.model, "peft_config", ()) for part in name.split("."))
        if tensor.requires_grad or is_of_an_adapter:  # whose frozen parameters are random
            return True
        owner = self.model.get_submodule(name.rpartition(".")[0])
        return not isinstance(tensor, nn.Parameter) and not isinstance(owner, PackedModule)

    def _optimizer_state(self) -> dict[str, Any]:
        optimizer = getattr(self.optimizer, "optimizer", self.optimizer)  # without accelerate's wrapper
        return {"optimizer": optimizer, "scheduler": self.lr_scheduler, "scaler": self.accelerator.scaler}

    def _load(self, checkpoint: str, into: dict[str, Any]) -> dict[str, Any]:
        if load_sharded(checkpoint, keys=["version"])["version"] > _VERSION:
            raise ValueError(f"{checkpoint} was saved by a newer anyshard: upgrade it")
        return load_sharded(checkpoint, into, keys=list(into))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """The checkpoint lacks a quantized model's weights, so they must be made as they were."""
        self._load(resume_from_checkpoint, {"model": self._model_state()})
        if "quantizing" not in _entries_of(resume_from_checkpoint):
            restore_settings(self.model, _LIKELY_IN_VERSION_1, is_certain=False)
        elif saved := self._load(resume_from_checkpoint, {"quantizing": None})["quantizing"]:
            restore_settings(self.model, FormatSettings(*saved), is_certain=True)

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(str(self.state.best_model_checkpoint))

    def _has_only_the_model(self, checkpoint: str) -> bool:
        """Without `save_only_model`, such a checkpoint raises as it is resumed."""
        return self.args.save_only_model and "optimizer" not in _entries_of(checkpoint)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None and not self._has_only_the_model(checkpoint):
            self._load(checkpoint, self._optimizer_state())

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if checkpoint is not None and not self._has_only_the_model(checkpoint):
            _restore_generators(self._load(checkpoint, {"generators": None})["generators"], self._context)
            if "dropout" in _entries_of(checkpoint):
                replica_of(self._parallel).dropout.load_state(self._load(checkpoint, {"dropout": None})["dropout"])

    def _skip(self, *args: Any) -> None:
        """Takes the place of transformers' steps whose work is done above."""

    _save_optimizer_and_scheduler = _save_scaler = _save_rng_state = _load_scaler = _push_from_checkpoint = _skip  # type: ignore[assignment]

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Every rank calls this. It writes a folder that plain transformers, or plain peft, loads."""
        is_checkpoint = _internal_call and output_dir is not None  # `push_to_hub` gives no folder
        if is_checkpoint and not _has_adapters(self.model) and not self.args.push_to_hub:
            os.makedirs(str(output_dir), exist_ok=True)  # and no rank needs memory for the whole model
        else:
            super().save_model(output_dir, _internal_call)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        world, folder = world_context(), Path(str(output_dir or self.args.output_dir))
        parameters = list(self.model.parameters())
        if not any(isinstance(each, ShardedTensor) for each in parameters):
            with world.shared_errors():
                super()._save(output_dir, state_dict)
            return
        with world.shared_errors():
            folder.mkdir(parents=True, exist_ok=True)
        with world.shared_errors():
            if self._context.rank == 0 or any(map(is_data_shard, parameters)):
                if hasattr(self.model, "save_pretrained"):
                    self.model.save_pretrained(folder)
                else:
                    save(self.model, folder / SAFE_WEIGHTS_NAME if world.rank == 0 else os.devnull)
            if world.rank == 0:
                if tokenizer := self.processing_class or getattr(self.data_collator, "tokenizer", None):
                    tokenizer.save_pretrained(folder)
                torch.save(self.args, folder / TRAINING_ARGS_NAME)


def _entries_of(checkpoint: str) -> Any:
    return decode(Manifest.read(Path(checkpoint)).structure, [])


def _refuse_checkpoints_of_transformers(run: Path) -> None:
    with world_context().shared_errors():
        # Only transformers writes these.
        for name in (SCHEDULER_NAME, "rng_state*.pth"):
            if found := max(run.glob(f"checkpoint-*/{name}"), default=None):
                raise ValueError(
                    f"{found.parent} was saved by transformers' Trainer, and cannot be resumed: load the model from "
                    "it, and train in another output_dir"
                )


def _gather_generators(context: MeshContext) -> list[Any]:
    own = random.getstate(), np.random.get_state(), [each.get_state() for each in generators_of(context)]
    return gather_objects(context, own)


def _restore_generators(saved: list[Any], context: MeshContext) -> None:
    """On more ranks than were saved, some share a state."""
    of_python, of_numpy, of_torch = saved[context.rank % len(saved)]
    random.setstate(of_python)
    np.random.set_state(of_numpy)
    for generator, state in zip(generators_of(context), of_torch):
        generator.set_state(state)


def _has_adapters(model: nn.Module) -> bool:
    return bool(getattr(model, "peft_config", None))
