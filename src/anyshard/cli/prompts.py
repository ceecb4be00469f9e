"""Reads a prompt from an argument, a file or a pipe."""

import os
import sys
from pathlib import Path


def read_prompt(prompt: str | None, path: Path | None, may_use_stdin: bool) -> str:
    if prompt is not None and path is not None:
        raise ValueError("give --prompt or --prompt-file, not both")
    if prompt is None and path is None and (not may_use_stdin or sys.stdin is None or sys.stdin.isatty()):
        raise ValueError("give a prompt with --prompt or --prompt-file" + ", or through a pipe" * may_use_stdin)
    data = os.fsencode(prompt) if prompt is not None else path.read_bytes() if path else sys.stdin.buffer.read()
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"the prompt is not UTF-8 text: {error}") from None
    if not text.strip():
        raise ValueError("the prompt is empty")
    return text if prompt is not None else text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\n")
