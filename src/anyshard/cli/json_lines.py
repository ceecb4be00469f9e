"""Answers many prompts at once, from JSON Lines to JSON Lines."""

import json
import threading
from collections.abc import Iterator
from dataclasses import asdict, replace
from queue import Queue
from typing import Any, BinaryIO, NamedTuple

from rich.console import Console

from anyshard.cli.inputs import MAX_PROMPT_BYTES, Template
from anyshard.engine.client import Client, Stream
from anyshard.engine.commands import Answer
from anyshard.engine.options import OPTION_NAMES, Options
from anyshard.engine.scheduler import MAX_RUNNING

_OTHER_LENGTH_NAMES = ("max_tokens", "max_completion_tokens")
_INPUT_NAMES = {"prompt", "messages", *OPTION_NAMES, *_OTHER_LENGTH_NAMES}
_OUTPUT_NAMES = {"line", "error", *Answer.__annotations__}


class _Line(NamedTuple):
    names: dict[str, Any]  # what the output repeats of it
    outcome: Stream | Exception


def answer_lines(client: Client, source: BinaryIO, template: Template, defaults: Options, log: Console) -> int:
    """Prints a line for each that is not blank, in their order. Returns how many have an error for an answer."""
    # A thread reads, so that an answer is printed even while the next line is yet to come.
    started: Queue[_Line | Exception | None] = Queue(2 * MAX_RUNNING)

    def read() -> None:
        try:
            for number, text in enumerate(_lines_of(source), start=1):
                if text.strip():
                    started.put(_start(client, number, text, template, defaults))
            source.close()
            started.put(None)
        except Exception as error:
            started.put(error)

    threading.Thread(target=read, daemon=True).start()
    failures, noticed = 0, {"line", "id"}
    for line in iter(started.get, None):
        if isinstance(line, Exception):
            raise line
        if columns := sorted(line.names.keys() - noticed):
            log.print(f"passing through, and not using as options: {', '.join(columns)}")
            noticed.update(columns)
        result = _result_of(line.outcome)
        failures += "error" in result
        print(json.dumps(line.names | result), flush=True)
    return failures


def _lines_of(source: BinaryIO) -> Iterator[bytes]:
    """A line that is too long is cut, just past the limit."""
    while line := source.readline(MAX_PROMPT_BYTES + 1):
        yield line
        while line and not line.endswith(b"\n"):
            line = source.readline(MAX_PROMPT_BYTES)


def _start(client: Client, number: int, text: bytes, template: Template, defaults: Options) -> _Line:
    names: dict[str, Any] = {"line": number}
    try:
        fields = _parse(text)
        names |= _further_columns(fields)
        given = {name: value for name, value in fields.items() if value is not None}
        if ("prompt" in given) == ("messages" in given):
            raise ValueError('a line needs either "prompt" or "messages"')
        if "prompt" in given:
            tokens = template.encode(client.encoder, given["prompt"])
        else:
            tokens = template.encode_messages(client.encoder, given["messages"])
        options = {name: given[name] for name in OPTION_NAMES if name in given}
        for name in filter(given.__contains__, _OTHER_LENGTH_NAMES):
            if options.setdefault("max_new_tokens", given[name]) != given[name]:
                raise ValueError(f"{name} differs from the line's other limit on tokens")
        return _Line(names, client.start([tokens], replace(defaults, **options), streams=False)[0])
    except (TypeError, ValueError) as error:
        return _Line(names, error)


def _further_columns(fields: dict[str, Any]) -> dict[str, Any]:
    """One that has the name of an output's column gets `input_` before it."""
    columns = {name: value for name, value in fields.items() if name not in _INPUT_NAMES}
    json.dumps(columns, allow_nan=False)  # which raises if the output would not be JSON
    for name in _OUTPUT_NAMES.intersection(columns):
        free = f"input_{name}"
        while free in columns:
            free = f"input_{free}"
        columns[free] = columns.pop(name)
    return columns


def _parse(text: bytes) -> dict[str, Any]:
    if len(text) > MAX_PROMPT_BYTES:
        raise ValueError(f"the line has more than {MAX_PROMPT_BYTES:,} bytes")
    try:
        value = json.loads(text.decode("utf-8-sig"), parse_constant=lambda _: None)  # NaN is an empty cell
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the line is not JSON in UTF-8: {error}") from None
    if isinstance(value, str):
        return {"prompt": value}
    if not isinstance(value, dict):
        raise ValueError('a line must be a string, or an object such as {"prompt": "Hello"}')
    return value


def _result_of(outcome: Stream | Exception) -> dict[str, Any]:
    if isinstance(outcome, Exception):
        return {"error": str(outcome)}
    try:
        answer = outcome.answer()
    except RuntimeError as error:
        return {"error": str(error)}
    return {name: value for name, value in asdict(answer).items() if value is not None}
