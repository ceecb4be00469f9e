"""anyshard generate"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from anyshard.cli import display, flags, startup
from anyshard.cli.inputs import Template, open_input, read_prompt
from anyshard.engine.options import Options
from anyshard.engine.settings import Settings

if TYPE_CHECKING:
    from anyshard.engine.client import Client


@flags.with_flags("settings", startup.model_flags)
@flags.with_flags("sampling", flags.sampling_flags(default_length=256))
def generate(
    settings: Settings,
    sampling: Options,
    prompt: Annotated[str | None, typer.Option(help="The text to answer. Any pipe's text comes first.")] = None,
    prompt_file: Annotated[Path | None, typer.Option(help="A text file that holds the prompt.")] = None,
    jsonl: Annotated[
        bool,
        typer.Option("--jsonl", help='Read a prompt from each line, as {"prompt": ...}, and write a line for each.'),
    ] = False,
    system: flags.System = None,
    chat: Annotated[bool, typer.Option(help="Apply the model's chat template, if it has one.")] = True,
) -> None:
    """Answer a prompt. The text goes to standard output, and all else to standard error."""
    template = Template.from_flags(applies=chat, system=system)
    log = display.console(stderr=True)
    if jsonl:
        if prompt is not None:
            raise ValueError("--jsonl reads --prompt-file or standard input, not --prompt")
        _answer_file(settings, template, sampling, prompt_file, log)
        return
    text = read_prompt(prompt, prompt_file, log, may_use_stdin=not startup.torchrun_ranks())
    with startup.loaded_model(settings, log, lambda encoder: template.encode(encoder, text)) as client:
        if client:
            _answer(client, template.encode(client.encoder, text), sampling, log)


def _answer(client: "Client", tokens: list[int], sampling: Options, log: Console) -> None:
    (stream,) = client.start([tokens], sampling, streams=True)
    for piece in stream:
        print(display.printable(piece), end="", flush=True)
    print(flush=True)
    answer, timing = stream.answer(), client.timing_of(stream)
    count = len(answer.tokens)
    rate = f" at {(count - 1) / timing.answer:.1f} tokens/s" if count > 1 else ""
    log.print(
        f"prompt: {len(tokens)} tokens at {len(tokens) / timing.prompt:.1f} tokens/s; answer: {count} tokens{rate}"
    )
    if answer.finish_reason == "length" and count == sampling.max_new_tokens:
        log.print(f"stopped after {count} tokens, which --max-new-tokens sets")
    elif answer.finish_reason == "length":
        is_context = len(tokens) + count == client.info.context_length
        log.print("stopped at the end of the model's context" if is_context else "stopped as --cache-size is used up")


def _answer_file(settings: Settings, template: Template, sampling: Options, path: Path | None, log: Console) -> None:
    from anyshard.cli.json_lines import answer_lines

    source = open_input(path, may_use_stdin=not startup.torchrun_ranks()) if startup.is_first_rank() else None
    with startup.loaded_model(settings, log, template.check) as client:
        if client and source and (failures := answer_lines(client, source, template, sampling, log)):
            raise ValueError(f'{failures} line(s) could not be answered: see "error" in the output')
