import os
import tempfile
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from peft import PeftModel
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, TrainerCallback, TrainingArguments

import anyshard as ash
from tests.integrations.test_peft import adapted, logits, trained
from tests.marks import slow_cases
from tests.paths import DATA
from tests.ranks import on, saved_for_all
from tests.tiny import tiny_mixture, tiny_model


def samples(count, seed):
    generator = torch.Generator().manual_seed(seed)
    rows = [torch.randint(3, 101, (2 + index * 5 % 9,), generator=generator) for index in range(count)]
    return [{"input_ids": row, "labels": row.masked_fill(row % 5 == 0, -100)} for row in rows]


def collate(rows):
    ids, labels = ([row[name] for row in rows] for name in ("input_ids", "labels"))
    return {"input_ids": pad_sequence(ids, True, 60), "labels": pad_sequence(labels, True, -100)}


def accuracy(prediction):
    counted = prediction.label_ids != -100
    hits = (prediction.predictions == prediction.inputs)[counted]
    return {
        "rows": len(counted),
        "labels": int(counted.sum()),
        "sum": int(prediction.predictions[counted].sum()),
        "hits": hits.sum(),
    }


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(samples(31, 0))


def trainer_for(kind, model, folder, batch_size, options=None, dataset=None, **arguments):
    settings = {
        "max_steps": 10, "gradient_accumulation_steps": 2, "learning_rate": 0.01, "adam_epsilon": 1e-4,
        "weight_decay": 0.1, "warmup_steps": 2, "logging_steps": 1, "eval_strategy": "steps", "eval_steps": 5,
        "save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False, "include_for_metrics": ["inputs"],
        "include_num_input_tokens_seen": "all",
    }  # fmt: skip
    sizes = {"per_device_train_batch_size": batch_size, "per_device_eval_batch_size": batch_size}
    trainer = kind(
        model,
        TrainingArguments(folder, **settings | sizes | arguments),
        collate,
        dataset or samples(31, 0),
        dataset or samples(8, 1),
        compute_metrics=accuracy,
        preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1),
        **options or {},
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def figures(trainer):
    names = ("loss", "grad_norm", "learning_rate", "epoch", "eval_loss", "eval_rows", "eval_labels", "eval_sum")
    return [{name: float(entry[name]) for name in names if name in entry} for entry in trainer.state.log_history]


def run(kind, make, folder, batch_size, options=None, resume=None, **arguments):
    try:
        trainer = trainer_for(kind, make(), folder, batch_size, options, **arguments)
        trainer.train(resume)
        return figures(trainer), trained(trainer.model)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)


def one_process(make, **arguments):
    with tempfile.TemporaryDirectory() as folder:
        return run(transformers.Trainer, make, folder, 6, **arguments)


def assert_all_close(results, expected):
    for each in results:
        assert_close(each, expected, atol=2e-4, rtol=2e-4)


def lora():
    return adapted(tiny_model())


def on_three_ranks(way, folder):
    mesh = ash.init()
    size = (3, 1, 2)[mesh.get_rank()]
    if way == "plain":
        return run(ash.Trainer, tiny_model, folder, size)
    if way == "sharded":
        options = {"shard": True, "shares": (1, 2, 0), "batch_shares": (1, 0, 2)}
        return run(ash.Trainer, tiny_model, folder, 2, options, use_cpu=True, gradient_checkpointing=True)
    if way == "stream":
        return run(ash.Trainer, tiny_model, folder, size, dataset=Stream())
    return run(ash.Trainer, lambda: adapted(ash.parallelize(tiny_model(), mesh)), folder, 6)


@pytest.mark.parametrize("way", ["plain", "sharded", "split lora", *slow_cases("stream")])
def test_ten_steps_on_three_ranks_match_transformers_in_one_process(way, on_ranks, tmp_path):
    expected = one_process(lora if way == "split lora" else tiny_model, dataset=Stream() if way == "stream" else None)
    assert expected[0][5]["eval_rows"] == (31 if way == "stream" else 8)
    assert_all_close(on_ranks(3, on_three_ranks, way, tmp_path), expected)


def split_and_sharded(folder):
    mesh = ash.init((2, 2), names=("dp", "tp"))
    size, options = (2, 4)[mesh["dp"].get_local_rank()], {"mesh": mesh["dp"], "shard": True}
    return run(ash.Trainer, lambda: ash.parallelize(tiny_model(), mesh["tp"]), folder, size, options, max_steps=3)


def test_split_and_sharded(on_ranks, tmp_path):
    assert_all_close(on_ranks(4, split_and_sharded, tmp_path), one_process(tiny_model, max_steps=3))


class StopOnOneRank(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == 7 and state.is_world_process_zero


def saving_run(make, folder, options):
    arguments = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 2}
    return run(ash.Trainer, make, folder, 6, options, True, accelerator_config={"split_batches": True}, **arguments)


@pytest.mark.filterwarnings("ignore:.*starting afresh")
@pytest.mark.parametrize("make", [tiny_model, *slow_cases(lora)])
def test_a_run_resumes_within_an_epoch_on_other_ranks(make, on_ranks, tmp_path):
    on_ranks(3, saving_run, make, tmp_path, {"shard": True, "callbacks": [StopOnOneRank()]})
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-4", "checkpoint-6"]
    next((tmp_path / "checkpoint-6").glob("anyshard-*")).unlink()
    assert_all_close(on_ranks(2, saving_run, make, tmp_path, {}), one_process(make))
    if make is lora:
        assert logits(PeftModel.from_pretrained(tiny_model(), tmp_path / "checkpoint-10")).isfinite().all()


@pytest.mark.parametrize("shard", [False, True])
@on(2)
def test_the_best_model_is_loaded_saved_and_predicts(shard, tmp_path):
    arguments = {
        "save_strategy": "steps",
        "save_steps": 1,
        "eval_steps": 1,
        "max_steps": 3,
        "bf16": shard,
        "use_cpu": True,
    }
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "save_total_limit": 1}
    trainer = trainer_for(ash.Trainer, tiny_model(), tmp_path, 2, {"shard": shard}, **arguments, **best)
    trainer.train()
    assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric
    trainer.save_model(tmp_path / "out")
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_close(trained(saved), trained(trainer.model))
    (row,) = samples(1, 3)
    assert np.mean(trainer.predict([row]).predictions == saved(row["input_ids"][None]).logits.argmax(-1).numpy()) >= 0.5
    AcceleratorState._reset_state(reset_partial_state=True)


class Regression(torch.nn.Module):
    """Its loss is a mean over rows, and it takes no count."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = torch.nn.Embedding(101, 1)

    def forward(self, input_ids, labels):
        return {"loss": self.table(input_ids[:, 0]).square().mean()}


def as_floats(rows):
    return collate(rows) | {"labels": torch.zeros(len(rows))}


def regression(folder, resume=None, **arguments):
    kind, size = (transformers.Trainer, 6) if folder is None else (ash.Trainer, (5, 1)[ash.init().get_rank()])
    with tempfile.TemporaryDirectory() as own:
        trainer = trainer_for(kind, Regression(), folder or own, size, eval_strategy="no", **arguments)
        trainer.data_collator = as_floats
        trainer.train(resume)
    AcceleratorState._reset_state(reset_partial_state=True)
    return figures(trainer), trained(trainer.model)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_checkpoint_is_resumed(version, on_ranks, tmp_path):
    assert_all_close(on_ranks(2, regression, tmp_path, DATA / f"trainer-checkpoint-v{version}"), regression(None))


def qlora(folder, resume, steps, state=None, options=None, **settings):
    model = ash.from_pretrained(folder / "base", bits=4, **settings)
    if state:
        model.load_state_dict(state)
    model = adapted(model)
    arguments = {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "no", "lr_scheduler_type": "constant"}
    trainer = trainer_for(ash.Trainer, model, folder / "run", 3, options, max_steps=steps, **arguments)
    trainer.train(resume)
    return logits(model)


@on(1)
def test_qlora_resumes_on_the_base_weights_that_it_began_with(tmp_path):
    tiny_model(heads=2, kv_heads=1, width=32, intermediate_size=128).save_pretrained(tmp_path / "base")
    expected = qlora(tmp_path, None, 6, group_size=32)
    first = tmp_path / "run" / "checkpoint-2"
    state = ash.load_sharded(first)
    del state["quantizing"]  # as version 1 was written, when groups of 32 were the default
    ash.save_sharded(state | {"version": 1}, first)
    qlora(tmp_path, first, 4)
    assert qlora(tmp_path, tmp_path / "run" / "checkpoint-4", 6).equal(expected)
    with pytest.warns(UserWarning, match="other base weights"):
        qlora(tmp_path, first, 3, method="trellis")

    tiny_model(heads=2, kv_heads=1, width=32, intermediate_size=128, seed=1).save_pretrained(tmp_path / "tuned")
    state = ash.from_pretrained(tmp_path / "tuned", bits=4, group_size=32).state_dict()
    assert qlora(tmp_path, first, 3, state).equal(qlora(tmp_path, first, 3, state, group_size=32))

    uniform = qlora(tmp_path, None, 3, method="uniform")
    assert qlora(tmp_path, first, 3).equal(uniform) and not qlora(tmp_path, None, 3).equal(uniform)


@on(2)
@pytest.mark.parametrize("way", ["split", "sharded"])
def test_qlora_resumes_on_its_base_weights_on_several_ranks(way, tmp_path):
    saved_for_all(tiny_model(heads=4, kv_heads=2, width=16, intermediate_size=192), tmp_path / "base")
    spread = {"mesh": ash.init(), "shares": (1, 2)} if way == "split" else {"options": {"shard": True}}
    expected = qlora(tmp_path, None, 4, group_size=32, **spread)
    assert_close(qlora(tmp_path, tmp_path / "run" / "checkpoint-2", 4, **spread), expected)


def test_a_model_that_takes_no_count_of_labels(on_ranks, tmp_path):
    assert_all_close(on_ranks(2, regression, tmp_path), regression(None))


class Normalized(torch.nn.Module):
    """It has a batch norm, and it draws as many random numbers as it has rows."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Embedding(101, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 101))

    def forward(self, input_ids, labels, num_items_in_batch=None, **_):
        torch.rand(len(input_ids))
        logits = self.layers(input_ids[:, 0])
        loss = torch.nn.functional.cross_entropy(logits, input_ids[:, 1], reduction="sum")
        return {"loss": loss / (num_items_in_batch or len(input_ids)), "logits": logits[:, None]}


def with_one_label(rows):
    return collate(rows) | {"labels": torch.zeros(len(rows), 1, dtype=torch.int64)}


class WishesOfTheFirstRank(TrainerCallback):
    def on_substep_end(self, args, state, control, **_):
        control.should_epoch_stop |= state.global_step == 1 and state.epoch < 1 and state.is_world_process_zero
        control.should_training_stop |= state.global_step == 3 and state.is_world_process_zero

    def on_evaluate(self, args, state, control, **_):
        control.should_save |= state.is_world_process_zero


def small_run(folder, resume=None, callbacks=(), attributes=(), **arguments):
    """With no folder, it runs transformers' own Trainer."""
    kind, size = (transformers.Trainer, 6) if folder is None else (ash.Trainer, (4, 2)[ash.init().get_rank()])
    with tempfile.TemporaryDirectory() as own:
        options = {"callbacks": list(callbacks)}
        trainer = trainer_for(kind, Normalized(), folder or own, size, options, samples(34, 0), **arguments)
        vars(trainer).update(attributes, data_collator=with_one_label, compute_metrics=None)
        loss = trainer.train(resume).training_loss
    AcceleratorState._reset_state(reset_partial_state=True)
    return figures(trainer), trainer.model.state_dict(), loss


@pytest.mark.parametrize(
    "options",
    [
        {"callbacks": [WishesOfTheFirstRank()], "eval_steps": 2},
        {"attributes": {"loss_is_scaled_for_ga": False}},
        {"accelerator_config": {"use_seedable_sampler": False}, "max_steps": 3},
    ],
    ids=["wishes", "averaged", "unseeded"],
)
def test_options_of_the_loop_with_a_batch_norm(options, on_ranks, tmp_path):
    assert_all_close(on_ranks(2, lambda: small_run(tmp_path, **options)), small_run(None, **options))


@on(2)
def test_a_run_resumes_between_epochs_with_one_order_and_all_that_was_saved(tmp_path):
    arguments = {"train_sampling_strategy": "group_by_length", "save_strategy": "epoch", "eval_strategy": "no"}
    expected = small_run(tmp_path, **arguments)
    assert_close(small_run(tmp_path, tmp_path / "checkpoint-3", save_only_model=True, **arguments)[:2], expected[:2])


def test_what_goes_to_the_hub_is_complete(on_ranks, tmp_path):
    def uploads():
        found = []
        with mock.patch("transformers.trainer.hf_api") as api, mock.patch.object(ash.Trainer, "create_model_card"):
            api().upload_folder = lambda folder_path, **_: found.append(os.listdir(folder_path)) or mock.Mock()
            hub = {"push_to_hub": True, "hub_strategy": "checkpoint", "save_strategy": "epoch", "max_steps": 1}
            trainer_for(ash.Trainer, tiny_model(), tmp_path / "run", 2, {"shard": True}, **hub).train()
            trainer_for(ash.Trainer, tiny_model(), tmp_path / "end", 2).push_to_hub()
        AcceleratorState._reset_state(reset_partial_state=True)
        return found

    (during, checkpoint, at_end), of_other_rank = on_ranks(2, uploads)
    assert all(any(name.startswith("model") for name in names) for names in (during, at_end))
    assert "anyshard.manifest" in checkpoint and not of_other_rank


class OwnLoaderAndLoss:
    def get_eval_dataloader(self, eval_dataset=None):
        return self.accelerator.prepare(torch.utils.data.DataLoader(self.eval_dataset, 6, collate_fn=collate))

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        """It ignores the count, which transformers expects it to use."""
        outputs = model(inputs["input_ids"], use_cache=False)
        loss = torch.nn.functional.cross_entropy(outputs.logits.mT, inputs["labels"], torch.arange(101.0))
        assert model.training or np.isfinite(outputs.logits.numpy()).all()
        return (loss, outputs) if return_outputs else loss


class OpaqueLoss(OwnLoaderAndLoss):
    """The same loss, in a form whose count cannot be found."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs, classes = model(inputs["input_ids"], use_cache=False), torch.arange(101.0)
        losses = torch.nn.functional.cross_entropy(outputs.logits.mT, inputs["labels"], classes, reduction="none")
        loss = losses.flatten() @ (1 / self.loss_weight(inputs)).expand(losses.numel())
        return (loss, outputs) if return_outputs else loss

    def loss_weight(self, inputs):
        return inputs["labels"].clamp(min=0).sum()


def subclassed(folder, own_methods):
    base, size = (transformers.Trainer, 6) if folder is None else (ash.Trainer, (4, 2)[ash.init().get_rank()])
    with tempfile.TemporaryDirectory() as own:
        return run(type("Own", (own_methods, base), {}), tiny_model, folder or own, size, max_steps=5)


@pytest.mark.parametrize("own_methods", [OwnLoaderAndLoss, OpaqueLoss])
def test_a_subclass_with_its_own_loader_and_class_weights(own_methods, on_ranks, tmp_path):
    assert_all_close(on_ranks(2, subclassed, tmp_path, own_methods), subclassed(None, own_methods))


def masked_run(kind, make, folder, size, **arguments):
    with mock.patch(f"{__name__}.collate", lambda rows, plain=collate: with_a_mask(plain(rows))):
        return run(kind, make, folder, size, max_steps=5, **arguments)


def with_a_mask(batch):
    return batch | {"attention_mask": batch["input_ids"] != 60}


@pytest.mark.parametrize("smoothing", [0, *slow_cases(0.1)])
def test_a_router_loss_counts_all_ranks_tokens(smoothing, on_ranks, tmp_path):
    arguments = {"prediction_loss_only": True, "label_smoothing_factor": smoothing}
    results = on_ranks(
        3, lambda: masked_run(ash.Trainer, tiny_mixture, tmp_path, (3, 1, 2)[ash.init().get_rank()], **arguments)
    )
    assert_all_close(results, masked_run(transformers.Trainer, tiny_mixture, tmp_path, 6, **arguments))


def with_dropout():
    return tiny_model("gpt2", attn_pdrop=0.2, resid_pdrop=0.2)


@pytest.mark.filterwarnings("ignore:.*starting afresh")
def test_dropout_is_that_of_one_rank_also_after_resuming_on_others(on_ranks, tmp_path):
    on_ranks(3, saving_run, with_dropout, tmp_path / "many", {"shard": True, "callbacks": [StopOnOneRank()]})
    resumed = on_ranks(2, saving_run, with_dropout, tmp_path / "many", {})
    assert_all_close(resumed, saving_run(with_dropout, tmp_path / "one", {}))


@on(2)
def test_a_frozen_part_of_an_adapter_is_resumed(tmp_path):
    weights = []
    for steps in (1, 2):
        down = (model := lora()).get_submodule("base_model.model.model.layers.0.mlp.up_proj.lora_A.default")
        down.weight.requires_grad_(False).mul_(steps)
        run(
            ash.Trainer,
            lambda model=model: model,
            tmp_path,
            2,
            resume=steps > 1,
            max_steps=steps,
            save_strategy="epoch",
        )
        weights.append(down.weight)
    assert weights[0].equal(weights[1])


@on(2)
def test_arguments_that_differ_or_divide_the_work_again_are_refused(tmp_path):
    with pytest.raises(ValueError, match="disagree on max_steps of the Trainer"):
        trainer_for(ash.Trainer, tiny_model(), tmp_path, 2, max_steps=1 + ash.init().get_rank())
    with pytest.raises(ValueError, match="does not take the argument auto_find_batch_size"):
        trainer_for(ash.Trainer, tiny_model(), tmp_path, 2, auto_find_batch_size=True)
    with pytest.raises(ValueError, match="steps within the backward pass"):
        trainer_for(ash.Trainer, tiny_model(), tmp_path, 2, optim="galore_adamw_layerwise")
    with pytest.raises(ValueError, match="enable_jit_checkpoint"):
        trainer_for(ash.Trainer, tiny_model(), tmp_path, 2, enable_jit_checkpoint=True)
    searching = trainer_for(ash.Trainer, None, tmp_path, 2, {"model_init": lambda: tiny_model()})
    searching.hp_search_backend = "optuna"
    with pytest.raises(NotImplementedError, match="each rank other trials"):
        searching.train()
    AcceleratorState._reset_state(reset_partial_state=True)


def test_a_finished_run_takes_no_further_step_when_it_is_started_again(tmp_path):
    arguments = {"max_steps": 2, "lr_scheduler_type": "constant", "save_strategy": "steps"}
    finished = run(ash.Trainer, tiny_model, tmp_path, 6, **arguments)[1]
    assert_close(run(ash.Trainer, tiny_model, tmp_path, 6, resume=True, **arguments)[1], finished, atol=0, rtol=0)


def test_checkpoints_of_transformers_are_not_taken_for_none(tmp_path):
    arguments = {"max_steps": 1, "save_strategy": "steps", "save_total_limit": 1}
    run(transformers.Trainer, tiny_model, tmp_path, 6, **arguments)
    with pytest.raises(ValueError, match="checkpoint-1 was saved by transformers' Trainer"):
        run(ash.Trainer, tiny_model, tmp_path, 6, resume=True, **arguments)


def with_a_further_term(kind):
    """As a router's balancing loss is, it is a mean that `num_items_in_batch` does not divide."""

    class WithAFurtherTerm(kind):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss, outputs = super().compute_loss(model, dict(inputs), True, num_items_in_batch)
            loss = loss + outputs.logits[:, :-1][inputs["labels"][:, 1:] != -100].square().mean()
            return (loss, outputs) if return_outputs else loss

    return WithAFurtherTerm


def test_a_term_beside_the_counted_loss_is_accumulated_as_in_transformers(on_ranks, tmp_path):
    def train(kind, size):
        return run(with_a_further_term(kind), tiny_model, tmp_path, size, max_steps=2, gradient_accumulation_steps=3)

    results = on_ranks(2, lambda: train(ash.Trainer, (4, 2)[ash.init().get_rank()]))
    assert_all_close(results, train(transformers.Trainer, 6))
