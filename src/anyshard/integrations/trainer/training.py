"""Runs this rank's part of each of the Trainer's batches, and joins the ranks' results."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import transformers
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import IterableDataset
from transformers.trainer_pt_utils import find_batch_size

from anyshard.distributed import init, single_axis_context, world_context
from anyshard.distributed.generators import adopt_first_state
from anyshard.integrations.trainer.checkpoints import SavingTrainer
from anyshard.integrations.trainer.one_process import OneProcessAccelerator, as_one_process, keep_own_part
from anyshard.integrations.trainer.predictions import gather_objects, joined
from anyshard.parallel.data import (
    DataParallel,
    count_labels,
    is_data_shard,
    loss_of_all_ranks,
    read_loss,
    recording_terms,
    replica_of,
    run_backward,
    serve_others,
)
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
            if not replica_of(model).averages:
                raise ValueError('anyshard.Trainer needs a DataParallel with reduction="mean"')
            self._context, self._parallel, model = replica_of(model).context, model, model.module
        else:
            self._context = single_axis_context(mesh or _default_mesh(model, args.device), "a batch is divided")
            self._shard, self._shares = shard, shares
            if model is not None:
                transformers.set_seed(args.seed)  # for a model on the meta device
                self._parallel = self._wrapped(model, args)
        args, self._batch_shares = as_one_process(args, self._context, batch_shares)
        self._items: deque[float | None] = deque()  # `num_items_in_batch`, for each of the step's micro-batches to come
        self._preprocess_logits: Callable[[Any, Any], Any] | None = None
        self._evaluated_rows = 0
        super().__init__(model, args, *more, **kwargs)
        handler: Any = self.callback_handler  # the loop calls no method of ours between that event and its test to stop
        handler.on_substep_end = partial(self._end_substep, handler.on_substep_end)

    def _wrapped(self, model: nn.Module, args: transformers.TrainingArguments) -> DataParallel:
        shard = self._shard or any(map(is_data_shard, model.parameters()))
        # Autocast alone would keep a 16-bit copy of every gathered weight for the backward pass.
        narrow = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else None
        return DataParallel(
            model if shard else model.to(args.device),
            self._context.mesh,
            shard=shard,
            shares=self._shares,
            compute_dtype=narrow if shard else None,
        )

    def call_model_init(self, trial: Any = None) -> Any:
        if getattr(self, "hp_search_backend", None) and world_context().size > 1:
            raise NotImplementedError("hyperparameter_search would give each rank other trials: loop over Trainers")
        model = super().call_model_init(trial)
        self._parallel = self._wrapped(model, self.args)
        return model

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        self._accelerator_arguments = super()._build_accelerator_args(**kwargs)
        return self._accelerator_arguments

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            raise ValueError("anyshard.Trainer does not run under accelerate's configuration for FSDP or DeepSpeed")
        self.accelerator = OneProcessAccelerator(**self._accelerator_arguments)
        self.gather_function = self.accelerator.gather_for_metrics

    # Batches

    def set_initial_training_values(self, args: transformers.TrainingArguments, dataloader: Any) -> Any:
        """The loader is divided here, and not where it is made, as a subclass may make its own."""
        keep_own_part(dataloader, self._batch_shares.training, self._context.rank)
        return super().set_initial_training_values(args, dataloader)

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        if self.state.global_step >= self.state.max_steps:  # resumed from its end, transformers would take another step
            self.control.should_training_stop = True
            return
        # Some samplers and datasets draw their order from it, and the model may have left it different on each rank.
        adopt_first_state(torch.default_generator, self._context)
        self._items.clear()
        super()._run_epoch(*args, **kwargs)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        super()._load_rng_state(checkpoint)
        if not self._items:  # the epoch has no batches yet, so its order is still to be drawn
            adopt_first_state(torch.default_generator, self._context)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        with self._context.shared_errors():
            batches, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
            own_weights = [float(self.loss_weight(batch)) if batch else 0.0 for batch in batches]
            own_items = self._count_items(batches)
        weights, items = zip(*self._context.all_gather_json([own_weights, own_items]))
        self._context.check_same("the number of batches that are left", [len(each) for each in weights])
        totals = [sum(of_batch) for of_batch in zip(*weights)]
        fractions = [own / (total or 1) for own, total in zip(own_weights, totals)]
        step_items = sum(filter(None, items))
        # A sum that is divided by the count is taken for a mean, so the ranks' counts must add up to the step's.
        self._items = deque(None if own_items is None else each * step_items for each in fractions)
        return batches, None

    def _count_items(self, batches: list[Any]) -> int | None:
        """This rank's, or None if the model takes no such count."""
        count = self._get_num_items_in_batch(batches, self.args.device)
        return None if count is None else int(count)

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        return super()._get_num_items_in_batch([batch for batch in batch_samples if batch], device)

    def loss_weight(self, inputs: Any) -> float:
        """What a term of the loss is a mean of if its count cannot be found: the labels that are classes, or the rows.

        If you override it, it is the weight of this rank's whole loss.
        """
        if (counted := self._count_items([inputs])) is not None:
            return counted
        labels = inputs.get(self.label_names[0] if len(self.label_names) == 1 else "labels")
        counted = count_labels(self.model, labels)
        return (find_batch_size(inputs) or 0) if counted is None else counted

    # Training

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """Returns the micro-batch's loss over all ranks."""
        model.train()
        if callable(start_training := getattr(self.optimizer, "train", None)):  # of a schedule-free optimizer
            start_training()
        items = self._items.popleft() if self._items else self._count_items([inputs])  # outside the loop
        loss = weight = None
        if inputs:
            weight, inputs = float(self.loss_weight(inputs)), self._prepare_inputs(inputs)
            with self._context.reporting_failure(), replica_of(self._parallel).forward_pass(inputs) as forward:
                loss = self._scaled_loss(model, inputs, items)
            forward.weight = weight
            forward.mark(loss)
        if (period := self.args.torch_empty_cache_steps) and self.state.global_step % period == 0:
            clear_device_cache()
        return self._backward(loss, weight, is_last=self.accelerator.sync_gradients)

    def _scaled_loss(self, model: nn.Module, inputs: Any, items: float | None) -> Any:
        count = None
        if items is not None:
            count = torch.tensor(items, dtype=torch.int64 if items % 1 == 0 else torch.float32, device=self.args.device)
        with self.compute_loss_context_manager():
            loss: Any = self.compute_loss(model, inputs, num_items_in_batch=count)
        # transformers adds up the micro-batches' losses if it expects them to use the count, and else averages them.
        are_added_up = getattr(self, "loss_is_scaled_for_ga", None)
        if are_added_up is None:
            are_added_up = count is not None or self.compute_loss_func is not None
        return loss if are_added_up else loss / self.current_gradient_accumulation_steps

    def _backward(self, loss: Tensor | None, weight: float | None, is_last: bool) -> Tensor:
        scaler, replica = self.accelerator.scaler, replica_of(self._parallel)
        scale = scaler.scale(torch.ones((), device=self.args.device)) if scaler else 1.0
        with nullcontext() if is_last else self._parallel.no_sync():
            scaled = None if loss is None else loss * scale
            total = run_backward(replica, scaled, self._given(weight), averages_micro_batches=False)
        return torch.tensor(total, dtype=torch.float32, device=self.args.device) / scale

    def _given(self, weight: float | None) -> float | None:
        """The result of `loss_weight`, if that is the user's own."""
        return None if getattr(self.loss_weight, "__func__", None) is Trainer.loss_weight else weight

    def _end_substep(self, run_callbacks: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.control = run_callbacks(*args, **kwargs)
        self._agree_on_control()
        if self.control.should_training_stop or self.control.should_epoch_stop:
            self._backward(None, None, is_last=True)  # transformers keeps the gradients so far
        return self.control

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

    def _evaluate(self, *args: Any, **kwargs: Any) -> Any:
        metrics = super()._evaluate(*args, **kwargs)
        _adopt_first_numbers(metrics)  # which now include the speed
        self._agree_on_control()
        return metrics

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        keep_own_part(dataloader, self._batch_shares.evaluation, self._context.rank)
        # `prediction_step` applies it, so that what the ranks send is small.
        self._preprocess_logits, self.preprocess_logits_for_metrics = self.preprocess_logits_for_metrics, None
        self._evaluated_rows = 0
        try:
            with self._context.reporting_failure():
                output: Any = super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            self.preprocess_logits_for_metrics = self._preprocess_logits
        _adopt_first_numbers(output.metrics)
        return output._replace(num_samples=self._evaluated_rows or output.num_samples)

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> Any:
        """Returns the results of the whole batch, on every rank."""
        main_name = getattr(self.model, "main_input_name", "input_ids")
        own, losses = None, list[Any]()
        if inputs:
            rows, read = find_batch_size(inputs) or 0, partial(self._compute_and_read_loss, self.compute_loss, losses)
            with (
                replica_of(self._parallel).forward_pass(inputs, is_on_all_ranks=True),
                _replaced(self, "compute_loss", read),
            ):
                loss, logits, labels = super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
            if loss is not None and not losses:  # a base class has computed it in another way
                losses.append(read_loss(loss, float(self.loss_weight(inputs)), None))
            if logits is not None and self._preprocess_logits is not None:
                logits = self._preprocess_logits(logits, labels)
            main_input = inputs[main_name] if "inputs" in self.args.include_for_metrics else None
            own = rows, bool(losses), logits, labels, main_input
        serve_others(self._context)
        row_counts, has_loss, *results = zip(*filter(None, gather_objects(self._context, own)))
        loss = torch.tensor(loss_of_all_ranks(next(iter(losses), None), self._context)) if any(has_loss) else None
        self._count_rows(sum(row_counts))
        logits, labels, main_input = map(joined, results)
        if main_input is not None and self._context.size > 1:
            inputs.clear()  # `batch_eval_metrics` would pass on the others, which have only this rank's rows
            inputs[main_name] = main_input  # where the loop looks for it
        return loss, logits, labels

    def _compute_and_read_loss(
        self, compute: Callable[..., Any], found: list[Any], model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """The counts behind a loss are read from its graph, so on several ranks evaluation records one too."""
        weight = float(self.loss_weight(inputs))
        with recording_terms() if self._context.size > 1 else nullcontext():
            loss, outputs = compute(model, inputs, *args, **kwargs)
        found.append(read_loss(loss, weight, self._given(weight)))
        return loss, outputs

    def _count_rows(self, rows: int) -> None:
        self._evaluated_rows += rows
        loader = self.accelerator.gradient_state.active_dataloader
        if isinstance(getattr(loader, "dataset", None), IterableDataset):
            loader.remainder = rows  # as accelerate's own loader of a stream has it, to weigh a short last batch


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    before = {name: vars(owner)[name]} if name in vars(owner) else {}
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        vars(owner).update(before)


def _adopt_first_numbers(metrics: dict[str, Any]) -> None:
    """Ranks must agree on the best model and on a plateau, even by a metric that is random or timed."""
    numbers = {name: value for name, value in metrics.items() if isinstance(value, float)}
    metrics.update(world_context().all_gather_json(numbers)[0])


def _default_mesh(model: nn.Module | None, device: torch.device) -> DeviceMesh:
    """That over which the model is sharded already, or else all ranks, unless all of them split it."""
    world = init(device=device.type)
    if model is None:
        return world
    if (shard := next(filter(is_data_shard, model.parameters()), None)) is not None:
        mesh = get_spec(shard).context.mesh  # type: ignore[arg-type]
        return mesh if mesh.ndim == 1 else DeviceMesh.from_group(mesh.get_group(0), device.type)
    split_layer = next(filter(is_split, model.modules()), None)
    model_ranks = 1 if split_layer is None else vars(split_layer)["forward"].context.size
    if model_ranks == 1:
        return world
    if model_ranks < world.size():
        raise ValueError("the model is split over some of the ranks: pass the mesh axis that divides the batch as mesh")
    return init((1, world.size()), names=("data", "model"), device=device.type)["data"]
