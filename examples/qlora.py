"""Trains a LoRA adapter for a 4-bit model on the lines of a text file. It needs `pip install ".[train]"`.

    torchrun --nproc-per-node 2 examples/qlora.py notes.txt tuned
    anyshard chat HuggingFaceTB/SmolLM2-135M-Instruct --adapter tuned

It runs without torchrun too. If it is stopped, the same command goes on from the last checkpoint, on any ranks.
"""

import argparse
from pathlib import Path

from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import AutoTokenizer, DataCollatorForSeq2Seq, TrainingArguments, set_seed

import anyshard as ash


def train(args: argparse.Namespace) -> float:
    ash.init()
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    lines = [line for line in args.text.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    encoded = tokenizer(lines, truncation=True, max_length=256).input_ids

    model = prepare_model_for_kbit_training(ash.from_pretrained(args.model, bits=4))
    model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"))
    settings = TrainingArguments(
        args.output,
        max_steps=args.steps,
        learning_rate=2e-4,
        per_device_train_batch_size=8,
        accelerator_config={"split_batches": True},  # so that it is 8 over all ranks, however many there are
        logging_steps=5,
        save_steps=20,
        save_total_limit=2,
        use_cpu=True,
    )
    dataset = [{"input_ids": ids, "labels": ids} for ids in encoded]
    trainer = ash.Trainer(model, settings, DataCollatorForSeq2Seq(tokenizer), dataset)
    loss = trainer.train(resume_from_checkpoint=True).training_loss
    trainer.save_model()
    return loss


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="one example on each line")
    parser.add_argument("output", help="a folder for the checkpoints and the adapter")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=100)
    return parser.parse_args(arguments)


if __name__ == "__main__":
    train(parse())
