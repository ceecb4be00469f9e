"""Reads a prompt from an argument, a file or a pipe."""

import codecs
import os
import sys
from pathlib import Path


def read_prompt(prompt: str | None, path: Path | None, may_use_stdin: bool) -> str:
    """Returns the text of --prompt, of --prompt-file, or else of a pipe on standard input."""
    if prompt is not None and path is not None:
        raise ValueError("give --prompt or --prompt-file, not both")
    if prompt is not None:
        return _decode(os.fsencode(prompt))  # the argument's original bytes, which may not be valid text
    data = path.read_bytes() if path is not None else _read_pipe(may_use_stdin)
    return _decode(data).replace("\r\n", "\n").replace("\r", "\n").rstrip("\n")


def _read_pipe(may_use_stdin: bool) -> bytes:
    advice = "give a prompt with --prompt or --prompt-file"
    if not may_use_stdin:
        raise ValueError(advice)
    if sys.stdin is None or sys.stdin.isatty():
        raise ValueError(f"{advice}, or through a pipe")
    return sys.stdin.buffer.read()


def _decode(data: bytes) -> str:
    """Decodes UTF-8, or UTF-16 with a byte order mark, and refuses a blank prompt."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"the prompt is not UTF-8 text: {error}") from None
    if not text.strip():
        raise ValueError("the prompt is empty")
    return text
