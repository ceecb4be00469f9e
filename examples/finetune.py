"""Fine-tunes a causal language model on the lines of a text file, on any number of ranks.

    python examples/finetune.py notes.txt --ranks 4 --split 2 --steps 5
    python examples/finetune.py notes.txt --ranks 3 --steps 10 --export tuned

The second command resumes from the first one's checkpoint. The losses are those of one process, whatever the
ranks. It also runs under torchrun, without --ranks.
"""

import argparse
import random
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoTokenizer

import anyshard as ash


def train(args: argparse.Namespace) -> list[float]:
    mesh = ash.init((ash.init().size() // args.split, args.split), names=("data", "model"))
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = ash.DataParallel(ash.from_pretrained(args.model, mesh["model"]), mesh["data"]).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate)
    state = {"model": model, "optimizer": optimizer, "step": 0}
    if (args.checkpoint / "anyshard.manifest").exists():
        ash.load_sharded(args.checkpoint, into=state)

    lines = [line for line in args.text.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    if not lines:
        raise ValueError(f"{args.text} has no text")
    random.Random(0).shuffle(lines)
    losses = []
    for step in range(state["step"], args.steps):
        # The batch depends on the step alone. A rank's part of it may be short or empty.
        batch = [lines[i % len(lines)] for i in range(step * args.batch_size, (step + 1) * args.batch_size)]
        loss = None
        if mine := batch[mesh["data"].get_local_rank() :: mesh["data"].size()]:
            inputs = tokenizer(mine, padding=True, truncation=True, max_length=args.max_length, return_tensors="pt")
            labels = inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100)
            loss = model(inputs.input_ids, attention_mask=inputs.attention_mask, labels=labels).loss
        losses.append(model.backward(loss).item())
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        state["step"] = step + 1
        if dist.get_rank() == 0:
            print(f"step {step + 1}: loss {losses[-1]:.4f}", flush=True)
        if state["step"] % args.save_every == 0 or state["step"] == args.steps:
            ash.save_sharded(state, args.checkpoint)

    if args.export and mesh["data"].get_local_rank() == 0:
        model.module.save_pretrained(args.export)
        if dist.get_rank() == 0:
            tokenizer.save_pretrained(args.export)
    return losses


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="one example on each line")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--ranks", type=int, help="local processes to start")
    parser.add_argument("--split", type=int, default=1, help="ranks that share one copy of the model")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=5, help="over all ranks")
    parser.add_argument("--max-length", type=int, default=256)
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint"))
    parser.add_argument("--save-every", type=int, default=50)
    parser.add_argument("--export", type=Path, help="write a folder that plain transformers loads")
    return parser.parse_args(arguments)


if __name__ == "__main__":
    options = parse()
    if options.ranks:
        ash.launch(train, options, ranks=options.ranks)
    else:
        train(options)
