"""Runs this rank's part of each of the Trainer's batches, and joins the ranks' results."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from transformers.trainer_pt_utils import find_batch_size

from anyshard.comm import MeshContext, init, single_axis_context, world_context
from anyshard.comm.randomness import adopt_first_state
from anyshard.integrations.trainer.checkpoints import SavingTrainer
from anyshard.integrations.trainer.gathering import IGNORED_LABEL, gather_objects, joined, weighted_mean
from anyshard.integrations.trainer.one_process import OneProcessAccelerator, as_one_process, keep_own_part
from anyshard.integrations.trainer.watched_count import WatchedCount
from anyshard.parallel.data import DataParallel, batch_context, is_data_shard, serve_others
from anyshard.parallel.tensor import is_split
from anyshard.tensor import get_spec

_CONTROL_FLAGS = ("should_training_stop", "should_epoch_stop", "should_save", "should_evaluate", "should_log")


class Trainer(SavingTrainer):
    """transformers' Trainer, with the results of one process that has the batches of all ranks.

    The ranks of `mesh` divide each batch, by default all that do not split the model. Each takes its own
    `per_device_train_batch_size`, or its part of their sum by `batch_shares`. `shard` and `shares` are DataParallel's.
    """

    def __init__(
        self,
        model: Any = None,
        args: transformers.TrainingArguments | None = None,
        *more: Any,
        mesh: DeviceMesh | None = None,
        shard: bool = False,
        shares: Sequence[float] | None = None,
        batch_shares: Sequence[float] | None = None,
        **kwargs: Any,
    ) -> None:
        args = args or transformers.TrainingArguments(output_dir="tmp_trainer")
        if isinstance(model, DataParallel):
            if mesh is not None or shard or shares is not None:
                raise ValueError("the model is a DataParallel, which has its own mesh, shard and shares")
            self._context, self._parallel, model = batch_context(model), model, model.module
        else:
            self._context = single_axis_context(mesh or _default_mesh(model, args.device), "a batch is divided")
            self._shards, self._shares = shard, shares
            if model is not None:
                transformers.set_seed(args.seed)  # for a model on the meta device
                self._parallel = self._wrapped(model, args)
        args, self._batch_shares = as_one_process(args, self._context, batch_shares)
        self._weights: deque[tuple[float, float]] = deque()  # this rank's and all ranks', in the next micro-batches
        super().__init__(model, args, *more, **kwargs)

    def _wrapped(self, model: nn.Module, args: transformers.TrainingArguments) -> DataParallel:
        shard = self._shards or any(map(is_data_shard, model.parameters()))
        # Autocast alone would keep a 16-bit copy of every gathered weight for the backward pass.
        narrow = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else None
        options: dict[str, Any] = {"shard": shard, "shares": self._shares, "compute_dtype": narrow if shard else None}
        return DataParallel(model if shard else model.to(args.device), self._context.mesh, **options)

    def call_model_init(self, trial: Any = None) -> Any:
        model = super().call_model_init(trial)
        self._parallel = self._wrapped(model, self.args)
        return model

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        self._accelerator_arguments = super()._build_accelerator_args(**kwargs)
        return self._accelerator_arguments

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        self.accelerator = OneProcessAccelerator(**self._accelerator_arguments)
        self.gather_function = self.accelerator.gather_for_metrics

    # Batches

    def set_initial_training_values(self, args: transformers.TrainingArguments, dataloader: Any) -> Any:
        """The loader is divided here, and not where it is made, as a subclass may make its own."""
        keep_own_part(dataloader, self._batch_shares.training, self._context.rank)
        return super().set_initial_training_values(args, dataloader)

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        # Some samplers and datasets draw their order from it, and dropout has left it different on each rank.
        adopt_first_state(torch.default_generator, self._context)
        super()._run_epoch(*args, **kwargs)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        with self._context.shared_errors():
            batches, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
            own = [float(self.loss_weight(batch)) if batch else 0.0 for batch in batches]
        by_rank = self._context.all_gather_json(own)
        self._context.check_same("the number of batches that are left", [len(each) for each in by_rank])
        self._weights = deque(zip(own, map(sum, zip(*by_rank))))
        return batches, None

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        return super()._get_num_items_in_batch([batch for batch in batch_samples if batch], device)

    def loss_weight(self, inputs: Any) -> float:
        """What this rank's loss is a mean of: the labels that are classes, or else the rows.

        Override it for a loss that is another mean, such as one with class weights.
        """
        if (counted := self._get_num_items_in_batch([inputs], self.args.device)) is not None:
            return float(counted)
        labels = inputs.get(self.label_names[0] if len(self.label_names) == 1 else "labels")
        if not isinstance(labels, Tensor) or labels.is_floating_point():
            return find_batch_size(inputs) or 0
        is_shifted = getattr(self, "_loss_shifts_labels", False)
        return float(((labels[..., 1:] if is_shifted else labels) != IGNORED_LABEL).sum())

    # Training

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """The last micro-batch of a step returns the whole step's loss, and the others 0."""
        model.train()
        if callable(start_training := getattr(self.optimizer, "train", None)):  # of a schedule-free optimizer
            start_training()
        loss, weight = None, 0.0
        own_weight, whole_weight = self._weights.popleft() if self._weights else (self.loss_weight(inputs), 1.0)
        if inputs:
            with self._context.reporting_failure(), self.compute_loss_context_manager():
                loss, weight = self._weighted_loss(model, self._prepare_inputs(inputs), own_weight, whole_weight)
        scaler, is_last = self.accelerator.scaler, self.accelerator.sync_gradients
        scale = scaler.scale(torch.ones((), device=self.args.device)) if scaler else 1.0
        with nullcontext() if is_last else self._parallel.no_sync():
            total = self._parallel.backward(None if loss is None else loss * scale, weight)
        return (total if is_last else torch.zeros_like(total)).to(self.args.device, torch.float32) / scale

    def _weighted_loss(self, model: nn.Module, inputs: Any, own: float, whole: float) -> tuple[Any, float]:
        """This rank's mean and its weight, such that the step's mean is the loss that transformers would have."""
        items = self._get_num_items_in_batch([inputs], self.args.device)
        watched = None if items is None else items.as_subclass(WatchedCount)
        loss: Any = self.compute_loss(model, inputs, num_items_in_batch=watched)
        is_added_up = getattr(self, "loss_is_scaled_for_ga", None)
        if is_added_up is None:
            is_added_up = items is not None or self.compute_loss_func is not None
        if is_added_up and watched is not None and watched.is_used:  # one mean over all micro-batches
            return loss, own
        # Each micro-batch has a mean of its own. transformers adds those up if it expects the count to be used.
        return loss * (self.current_gradient_accumulation_steps if is_added_up else 1), own / (whole or 1)

    def _track_num_input_tokens(self, inputs: Any) -> None:
        if self.args.include_num_input_tokens_seen != "no":
            before = self.state.num_input_tokens_seen
            if inputs:
                super()._track_num_input_tokens(inputs)
            own = self.state.num_input_tokens_seen - before
            self.state.num_input_tokens_seen = before + sum(self._context.all_gather_json(own))

    def store_flos(self) -> None:
        self.current_flos = sum(self._context.all_gather_json(self.current_flos))
        super().store_flos()

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        self._agree_on_control()
        super()._maybe_log_save_evaluate(*args, **kwargs)
        self._agree_on_control()

    def _agree_on_control(self) -> None:
        """What a callback asks for on one rank, all ranks do."""
        by_rank = world_context().all_gather_json([getattr(self.control, name) for name in _CONTROL_FLAGS])
        for name, wishes in zip(_CONTROL_FLAGS, zip(*by_rank)):
            setattr(self.control, name, any(wishes))

    # Evaluation

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        keep_own_part(dataloader, self._batch_shares.evaluation, self._context.rank)
        # `prediction_step` applies it, so that what the ranks send is small.
        self._preprocess_logits: Callable[[Any, Any], Any] | None = self.preprocess_logits_for_metrics
        self.preprocess_logits_for_metrics, self._evaluated_rows = None, 0
        try:
            with self._context.reporting_failure():
                output: Any = super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            self.preprocess_logits_for_metrics = self._preprocess_logits
        # Ranks must agree on the best model, even by a metric that is random or timed.
        numbers = {name: value for name, value in output.metrics.items() if isinstance(value, float)}
        output.metrics.update(world_context().all_gather_json(numbers)[0])
        return output._replace(num_samples=self._evaluated_rows or output.num_samples)

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> Any:
        """Returns the results of the whole batch, on every rank."""
        main_name = getattr(self.model, "main_input_name", "input_ids")
        own = None
        if inputs:
            items, rows = float(self.loss_weight(inputs)), find_batch_size(inputs) or 0
            loss, logits, labels = super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
            if logits is not None and (preprocess := getattr(self, "_preprocess_logits", None)):
                logits = preprocess(logits, labels)
            main_input = inputs[main_name] if "inputs" in self.args.include_for_metrics else None
            own = items, rows, loss, logits, labels, main_input
        serve_others(self._context)
        counts, row_counts, losses, *results = zip(*filter(None, gather_objects(self._context, own)))
        self._evaluated_rows = getattr(self, "_evaluated_rows", 0) + sum(row_counts)
        logits, labels, main_input = map(joined, results)
        if main_input is not None:
            inputs[main_name] = main_input  # where the loop looks for it
        return weighted_mean(losses, counts), logits, labels


def _default_mesh(model: nn.Module | None, device: torch.device) -> DeviceMesh:
    """That over which the model is sharded already, or else all ranks, unless all of them split it."""
    world, members = init(device=device.type), model or nn.Module()
    if (shard := next(filter(is_data_shard, members.parameters()), None)) is not None:
        mesh = get_spec(shard).context.mesh  # type: ignore[arg-type]
        return mesh if mesh.ndim == 1 else DeviceMesh.from_group(mesh.get_group(0), device.type)
    split = next(filter(is_split, members.modules()), None)
    context: MeshContext | None = None if split is None else vars(split)["forward"].context
    if context is None or context.size == 1:
        return world
    if context.size < world.size():
        raise ValueError("the model is split over some of the ranks: pass the mesh axis that divides the batch as mesh")
    return init((1, world.size()), names=("data", "model"), device=device.type)["data"]
