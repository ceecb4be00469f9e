"""anyshard generate"""

import io
import os
import sys
import time
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from anyshard.cli import display, options
from anyshard.cli.plan import holdings
from anyshard.cli.prompts import read_prompt
from anyshard.comm import context_of, init, launch
from anyshard.quant import QuantFormat, kernel_name


@dataclass(frozen=True)
class Job:
    model: str
    prompt: str
    shares: list[float]
    bits: int | None
    group_size: int
    dtype: str
    max_new_tokens: int
    temperature: float
    top_p: float
    seed: int | None
    chat: bool


def generate(
    model: options.Model,
    prompt: Annotated[str | None, typer.Option(help="The text to answer. By default, standard input.")] = None,
    prompt_file: Annotated[Path | None, typer.Option(help="A text file that holds the prompt.")] = None,
    ranks: options.Ranks = None,
    shares: options.Shares = None,
    bits: options.Bits = None,
    group_size: options.GroupSize = 32,
    dtype: options.Dtype = "float32",
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 256,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0.0,
    top_p: Annotated[
        float, typer.Option(min=0, max=1, help="With --temperature: sample from this much probability.")
    ] = 1.0,
    seed: Annotated[int | None, typer.Option(min=0, max=2**63 - 1, help="Makes sampling repeatable.")] = None,
    chat: Annotated[bool, typer.Option(help="Apply the model's chat template, if it has one.")] = True,
) -> None:
    """Answer a prompt. The text goes to standard output, and all else to standard error."""
    world = int(os.environ["WORLD_SIZE"]) if "RANK" in os.environ and "WORLD_SIZE" in os.environ else None
    if world and ranks not in (None, world):
        raise ValueError(f"--ranks is {ranks}, but torchrun started {world}")
    if not temperature < float("inf") or not top_p <= 1:
        raise ValueError("--temperature and --top-p must be finite numbers")
    QuantFormat.unsized(bits or 8, group_size)
    parts = options.parse_shares(shares, world or ranks)
    text = read_prompt(prompt, prompt_file, may_use_stdin=not world)
    job = Job(model, text, parts, bits, group_size, dtype, max_new_tokens, temperature, top_p, seed, chat)
    if world or len(parts) == 1:
        _run(job)
    else:
        launch(_run, job, ranks=len(parts))


def _run(job: Job) -> None:
    """One rank's work."""
    import transformers

    from anyshard.models.loading import load_model

    mesh = init() if len(job.shares) > 1 else None
    ranks = context_of(mesh) if mesh else None
    speaks = not ranks or ranks.rank == 0
    log = display.console(stderr=True, quiet=not speaks)
    transformers.logging.set_verbosity_error()
    if not speaks:
        transformers.logging.disable_progress_bar()
    if ranks:  # a model's folder may differ from host to host, so its contents are compared instead
        ranks.require_same_entries("the command", asdict(job) | {"model": None})
    with ranks.shared_errors() if ranks else nullcontext():
        tokenizer, inputs, room = _prepare(job)
        if speaks and mesh:
            display.print_holdings(log, holdings(job.model, job.shares, job.bits, job.group_size, job.dtype))
    started = time.perf_counter()
    with display.progress_bar(log, "loading") as progress:
        model, quant_format = load_model(
            job.model, mesh, job.bits, job.group_size, job.shares, job.dtype, progress=progress
        )
    held = "" if mesh else f"one rank holds all {display.size_text(_nbytes(model))}, "
    kernel = f"{kernel_name()} at {quant_format.bits} bits" if quant_format else f"torch at {job.dtype}"
    log.print(f"loaded in {time.perf_counter() - started:.1f} s, {held}kernel: {kernel}")

    if job.seed is not None:
        torch.manual_seed(job.seed)
    else:
        torch.seed()
    sampling = {"temperature": job.temperature, "top_p": job.top_p, "top_k": 0} if job.temperature > 1e-6 else {}
    streamer = _timed_streamer(tokenizer) if speaks else None
    with torch.inference_mode():
        model.generate(
            **inputs,
            max_new_tokens=min(job.max_new_tokens, room),
            do_sample=bool(sampling),
            num_beams=1,
            num_return_sequences=1,
            streamer=streamer,
            pad_token_id=tokenizer.pad_token_id if tokenizer.pad_token_id is not None else tokenizer.eos_token_id,
            **sampling,
        )
    if streamer:
        log.print(_speeds(inputs["input_ids"].shape[1], streamer.times))
        if len(streamer.times) - 1 == room < job.max_new_tokens:
            log.print("stopped at the end of the model's context")


def _nbytes(model: torch.nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def _prepare(job: Job) -> tuple[Any, dict[str, torch.Tensor], int]:
    """The tokenizer, the model's inputs, and how many tokens still fit in its context."""
    from anyshard.models.folders import Folder

    folder = Folder(job.model)
    config = folder.causal_config()
    if not folder.has_tokenizer():
        raise FileNotFoundError(f"{folder.name} has no tokenizer files")
    tokenizer = folder.tokenizer()
    if job.chat and tokenizer.chat_template:
        messages = [{"role": "user", "content": job.prompt}]
        encoded: Any = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)
    else:
        encoded = tokenizer(job.prompt)
    ids = torch.tensor([encoded["input_ids"]])
    if not ids.numel():
        raise ValueError("the model's tokenizer has no token for anything in the prompt")
    context = getattr(config, "max_position_embeddings", None) or sys.maxsize
    if ids.shape[1] >= context:
        raise ValueError(
            f"the prompt has {ids.shape[1]} tokens, and the model's context holds {context} with the answer"
        )
    return tokenizer, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, context - ids.shape[1]


def _timed_streamer(tokenizer: Any) -> Any:
    from transformers import TextStreamer

    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may write what the locale has no code for
        sys.stdout.reconfigure(errors="backslashreplace")

    class TimedStreamer(TextStreamer):
        times: list[float] = []  # noqa: RUF012  (of the prompt, then of each token)

        def put(self, value: Any) -> None:
            self.times.append(time.perf_counter())
            super().put(value)

    return TimedStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)


def _speeds(prompt_tokens: int, times: list[float]) -> str:
    text = f"prompt: {prompt_tokens} tokens at {prompt_tokens / (times[1] - times[0]):.1f} tokens/s"
    rate = f" at {(len(times) - 2) / (times[-1] - times[1]):.1f} tokens/s" if len(times) > 2 else ""
    return f"{text}; answer: {len(times) - 1} tokens{rate}"
