"""anyshard generate"""

import io
import os
import sys
import time
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, cast

import torch
import typer
from rich.console import Console
from torch.distributed.device_mesh import DeviceMesh

from anyshard._kernels import kernel_name
from anyshard.cli import display, options
from anyshard.cli.prompts import read_prompt, refuse_long_prompt
from anyshard.comm import context_of, init, launch
from anyshard.comm.cores import usable_threads
from anyshard.models.hf.language_model import MidTextDecoder, context_length, end_tokens, require_causal
from anyshard.models.widths import Widths, describe_widths

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase, TextStreamer

    from anyshard.models.io.folder import ModelFolder


@dataclass(frozen=True)
class Job:
    model: str
    revision: str | None
    prompt: str
    shares: list[float]
    widths: Widths
    dtype: str
    max_new_tokens: int
    temperature: float
    top_p: float
    seed: int | None
    chat: bool


class Prompt(NamedTuple):
    tokenizer: "PreTrainedTokenizerBase"
    ids: torch.Tensor
    room: int  # how many tokens still fit in the model's context


def generate(
    model: options.Model,
    prompt: Annotated[str | None, typer.Option(help="The text to answer. By default, standard input.")] = None,
    prompt_file: Annotated[Path | None, typer.Option(help="A text file that holds the prompt.")] = None,
    ranks: options.Ranks = None,
    shares: options.Shares = None,
    bits: options.Bits = None,
    layer_bits: options.LayerBits = None,
    size: options.Size = None,
    group_size: options.GroupSize = None,
    dtype: options.Dtype = "float32",
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 256,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0.0,
    top_p: Annotated[
        float, typer.Option(min=0, max=1, help="With --temperature: sample from this much probability.")
    ] = 1.0,
    seed: Annotated[int | None, typer.Option(min=0, max=2**63 - 1, help="Makes sampling repeatable.")] = None,
    chat: Annotated[bool, typer.Option(help="Apply the model's chat template, if it has one.")] = True,
    revision: options.Revision = None,
) -> None:
    """Answer a prompt. The text goes to standard output, and all else to standard error."""
    world = int(os.environ["WORLD_SIZE"]) if "RANK" in os.environ and "WORLD_SIZE" in os.environ else None
    if world and ranks not in (None, world):
        raise ValueError(f"--ranks is {ranks}, but torchrun started {world}")
    if not temperature < float("inf") or not top_p <= 1:
        raise ValueError("--temperature and --top-p must be finite numbers")
    widths = options.parse_widths(bits, group_size, layer_bits, size)
    parts = options.parse_shares(shares, world or ranks)
    text = read_prompt(prompt, prompt_file, may_use_stdin=not world)
    job = Job(model, revision, text, parts, widths, dtype, max_new_tokens, temperature, top_p, seed, chat)
    if world or len(parts) == 1:
        torch.set_num_threads(usable_threads())
        _run(job)
    else:
        launch(_run, job, ranks=len(parts))


def _run(job: Job) -> None:
    """Does one rank's work. Only the first rank prints."""
    import transformers

    mesh = init() if len(job.shares) > 1 else None
    is_first = mesh is None or context_of(mesh).rank == 0
    log = display.console(stderr=True, quiet=not is_first)
    transformers.logging.set_verbosity_error()
    if not is_first:
        transformers.logging.disable_progress_bar()
    with display.plain_warnings(log):
        model, prompt = _load(job, mesh, log, is_first)
        _answer(job, model, prompt, log, is_first)


def _load(job: Job, mesh: DeviceMesh | None, log: Console, is_first: bool) -> tuple["PreTrainedModel", Prompt]:
    from anyshard.models.io.folder import ModelFolder
    from anyshard.models.loading import load_model
    from anyshard.models.summary import summarize

    context = context_of(mesh) if mesh else None
    if context:  # a model's folder may differ from host to host, so its contents are compared instead
        context.require_same_entries(
            "the command", asdict(job) | asdict(job.widths) | dict.fromkeys(("model", "revision", "widths"))
        )
    with context.shared_errors() if context else nullcontext():
        folder = ModelFolder(job.model, job.revision)
        prompt = _tokenize(job, folder)
        if is_first and mesh and job.widths.size is None:  # what a size gives each rank depends on the weights
            summary = summarize(folder, job.shares, job.widths, job.dtype, reads_weights=True)
            display.print_summaries(log, summary.ranks)
    started = time.perf_counter()
    with display.progress_bar(log) as progress:
        loaded = load_model(lambda: folder, mesh, job.widths, job.shares, job.dtype, progress=progress)
    held = "" if mesh else f"one rank holds all {display.size_text(_nbytes(loaded.model))}, "
    kernel = f"{kernel_name()} at {describe_widths(loaded.formats)}" if loaded.formats else f"torch at {job.dtype}"
    log.print(f"loaded in {time.perf_counter() - started:.1f} s, {held}kernel: {kernel}")
    return loaded.model, prompt


def _answer(job: Job, model: Any, prompt: Prompt, log: Console, is_first: bool) -> None:
    if job.seed is not None:
        torch.manual_seed(job.seed)
    else:
        torch.seed()
    tokenizer = prompt.tokenizer
    sampling = {"temperature": job.temperature, "top_p": job.top_p, "top_k": 0} if job.temperature > 1e-6 else {}
    times: list[float] = []
    with torch.inference_mode():
        model.generate(
            input_ids=prompt.ids,
            attention_mask=torch.ones_like(prompt.ids),
            max_new_tokens=min(job.max_new_tokens, prompt.room),
            do_sample=bool(sampling),
            num_beams=1,
            num_return_sequences=1,
            streamer=_timed_streamer(tokenizer, times) if is_first else None,
            pad_token_id=tokenizer.pad_token_id if tokenizer.pad_token_id is not None else tokenizer.eos_token_id,
            eos_token_id=end_tokens(model, tokenizer),
            tokenizer=tokenizer,  # for the stop strings of a generation config
            **sampling,
        )
    if is_first:
        log.print(_speeds(prompt.ids.shape[1], times))
        if len(times) - 1 == prompt.room < job.max_new_tokens:
            log.print("stopped at the end of the model's context")


def _nbytes(model: torch.nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def _tokenize(job: Job, folder: "ModelFolder") -> Prompt:
    config = folder.config()
    require_causal(config, folder.name)
    if not folder.has_tokenizer():
        raise FileNotFoundError(f"{folder.name} has no tokenizer files")
    tokenizer = folder.tokenizer()
    limit = context_length(config)
    refuse_long_prompt(job.prompt, lambda text: len(tokenizer(text)["input_ids"]), limit)
    if job.chat and tokenizer.chat_template:
        messages = [{"role": "user", "content": job.prompt}]
        encoded: Any = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)
    else:
        encoded = tokenizer(job.prompt)
    ids = torch.tensor([encoded["input_ids"]])
    if not ids.numel():
        raise ValueError("the model's tokenizer has no token for anything in the prompt")
    if ids.shape[1] >= limit:
        raise ValueError(f"the prompt has {ids.shape[1]} tokens, and the model's context holds {limit} with the answer")
    return Prompt(tokenizer, ids, limit - ids.shape[1])


def _timed_streamer(tokenizer: "PreTrainedTokenizerBase", times: list[float]) -> "TextStreamer":
    """Prints the answer, and adds to `times` when the prompt and each token arrive."""
    from transformers import TextStreamer

    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may write what the locale has no code for
        sys.stdout.reconfigure(errors="backslashreplace")

    class TimedStreamer(TextStreamer):
        def put(self, value: Any) -> None:
            times.append(time.perf_counter())
            super().put(value)

    return TimedStreamer(cast(Any, MidTextDecoder(tokenizer)), skip_prompt=True, skip_special_tokens=True)


def _speeds(prompt_tokens: int, times: list[float]) -> str:
    text = f"prompt: {prompt_tokens} tokens at {prompt_tokens / (times[1] - times[0]):.1f} tokens/s"
    rate = f" at {(len(times) - 2) / (times[-1] - times[1]):.1f} tokens/s" if len(times) > 2 else ""
    return f"{text}; answer: {len(times) - 1} tokens{rate}"
