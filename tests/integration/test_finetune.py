"""The examples, stopped on one mesh and resumed on another."""

import random

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples import finetune, qlora
from tests.tiny import save_with_tokenizer

LINES = [f"{n} is {' and '.join(['even', 'odd'][k % 2] for k in range(n, n + n % 4 + 1))}" for n in range(23)]


def one_process(name, steps, batch_size):
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    optimizer, lines, losses = torch.optim.AdamW(model.parameters(), lr=1e-4), list(LINES), []
    random.Random(0).shuffle(lines)
    for step in range(steps):
        batch = tokenizer(
            (lines * 5)[step * batch_size : (step + 1) * batch_size],
            padding=True,
            padding_side="right",
            return_tensors="pt",
        )
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        (loss := model(batch.input_ids, attention_mask=batch.attention_mask, labels=labels).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return model, losses


@pytest.mark.parametrize(
    ("name", "batch_size"),
    [(None, 2), pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", 5, marks=[pytest.mark.hub, pytest.mark.slow])],
)
def test_stopped_on_a_2x2_mesh_and_resumed_on_3_ranks(name, batch_size, on_ranks, tmp_path):
    name = name or str(save_with_tokenizer(tmp_path / "model"))
    (tmp_path / "text").write_text("\r\n".join(LINES), encoding="utf-8-sig")
    common = [
        tmp_path / "text",
        "--model",
        name,
        "--checkpoint",
        tmp_path / "state",
        "--batch-size",
        batch_size,
        "--learning-rate",
        1e-4,
    ]
    losses = []
    for count, more in ((4, ["--split", 2, "--steps", 5]), (3, ["--steps", 10, "--export", tmp_path / "tuned"])):
        losses += on_ranks(count, finetune.train, finetune.parse([str(each) for each in common + more]))[0]
    model, expected = one_process(name, 10, batch_size)
    assert losses == pytest.approx(expected, abs=1e-3)
    ids = AutoTokenizer.from_pretrained(tmp_path / "tuned")(LINES[3], return_tensors="pt").input_ids
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    assert exported(ids, labels=ids).loss.item() == pytest.approx(model(ids, labels=ids).loss.item(), abs=1e-3)


@pytest.mark.parametrize(
    "name", [None, pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=[pytest.mark.hub, pytest.mark.slow])]
)
def test_qlora_writes_an_adapter_that_plain_peft_loads(name, on_ranks, tmp_path):
    name = name or str(save_with_tokenizer(tmp_path / "model"))
    (tmp_path / "text").write_text("\n".join(LINES))
    common = [str(tmp_path / "text"), str(tmp_path / "tuned"), "--model", name, "--steps"]
    early, late = (
        on_ranks(ranks, qlora.train, qlora.parse([*common, steps]))[0] for ranks, steps in ((3, "4"), (2, "8"))
    )
    assert late < early
    ids = AutoTokenizer.from_pretrained(name)(LINES[3], return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    before = model(ids, labels=ids).loss
    assert PeftModel.from_pretrained(model, tmp_path / "tuned")(ids, labels=ids).loss < before
