"""Reads a prompt from an argument, a file or a pipe, and other text from a file."""

import codecs
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import BinaryIO

MAX_PROMPT_BYTES = 16 << 20
_FIRST_PREFIX = 1 << 16


def read_prompt(prompt: str | None, path: Path | None, may_use_stdin: bool) -> str:
    """Returns the text of --prompt, of --prompt-file, or else of a pipe on standard input."""
    if prompt is not None and path is not None:
        raise ValueError("give --prompt or --prompt-file, not both")
    if prompt is not None:
        return _decode(os.fsencode(prompt), "the prompt")  # the argument's original bytes, which may not be valid text
    with _pipe(may_use_stdin) if path is None else path.open("rb") as source:
        return _read(source, "the prompt", path).rstrip("\n")


def read_text_file(path: Path) -> str:
    with path.open("rb") as source:
        return _read(source, "the text", path)


def _read(source: BinaryIO, what: str, path: Path | None) -> str:
    data = source.read(MAX_PROMPT_BYTES + 1)
    if len(data) > MAX_PROMPT_BYTES:
        raise ValueError(f"{path or what} has more than {MAX_PROMPT_BYTES:,} bytes, which is the limit for {what}")
    return _decode(data, what).replace("\r\n", "\n").replace("\r", "\n")


def refuse_long_prompt(prompt: str, count_tokens: Callable[[str], int], context_length: int) -> None:
    """Raises if a mere start of the prompt is far too long. Tokenizing all of it could take gigabytes."""
    length = _FIRST_PREFIX
    while 2 * length < len(prompt):
        if count_tokens(prompt[:length]) > context_length:
            raise ValueError(f"the prompt has far more tokens than the {context_length} that the model's context holds")
        length *= 2


def _pipe(may_use_stdin: bool) -> AbstractContextManager[BinaryIO]:
    advice = "give a prompt with --prompt or --prompt-file"
    if not may_use_stdin:
        raise ValueError(advice)
    if sys.stdin is None or sys.stdin.isatty():
        raise ValueError(f"{advice}, or through a pipe")
    return nullcontext(sys.stdin.buffer)


def _decode(data: bytes, what: str) -> str:
    """Decodes UTF-8, or UTF-16 with a byte order mark, and refuses blank text."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{what} is not UTF-8 text: {error}") from None
    if not text.strip():
        raise ValueError(f"{what} is empty")
    return text
