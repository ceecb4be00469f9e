"""Reads a prompt from an argument, a file or a pipe, and other text from a file."""

import codecs
import os
import stat
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, cast

from rich.console import Console

if TYPE_CHECKING:
    from anyshard.chat.prompts import PromptEncoder

MAX_PROMPT_BYTES = 16 << 20
_PATIENCE_SECONDS = 3


class Template(NamedTuple):
    """How a prompt is put to the model: as a user's message, if it has a chat template and that applies."""

    applies: bool
    system: str | None

    @staticmethod
    def from_flags(applies: bool, system: str | None) -> "Template":
        return Template(applies, None if system is None else _checked_argument(system, "--system"))

    def check(self, encoder: "PromptEncoder") -> None:
        if self.system is not None and not (self.applies and encoder.has_chat_template):
            raise ValueError("--system needs a model with a chat template, and cannot go with --no-chat")

    def encode(self, encoder: "PromptEncoder", prompt: Any) -> list[int]:
        self.check(encoder)
        if isinstance(prompt, str) and not prompt.strip():
            raise ValueError("the prompt is empty")
        if self.applies and encoder.has_chat_template and isinstance(prompt, str):
            return self.encode_messages(encoder, [{"role": "user", "content": prompt}])
        return encoder.encode(prompt)

    def encode_messages(self, encoder: "PromptEncoder", messages: Any) -> list[int]:
        """Messages that start with a system message keep their own."""
        return encoder.encode_chat(messages, self.system)


def read_prompt(prompt: str | None, path: Path | None, log: Console, may_use_stdin: bool) -> str:
    """Returns the text of any pipe on standard input, and then that of --prompt or of --prompt-file."""
    if prompt is not None and path is not None:
        raise ValueError("give --prompt or --prompt-file, not both")
    if prompt is not None:
        text = _checked_argument(prompt, "the prompt")
    else:
        with open_input(path, may_use_stdin) as source:
            text = _not_blank(_read(source, "the prompt", path), "the prompt").rstrip("\n")
    if (prompt is None and path is None) or not may_use_stdin or not _has_pipe():
        return text
    # A script may pass on a pipe that nothing will ever write to.
    notice = threading.Timer(_PATIENCE_SECONDS, log.print, ["reading standard input: close it with < /dev/null"])
    notice.start()
    try:
        piped = _read(sys.stdin.buffer, "the prompt", None).rstrip("\n")
    finally:
        notice.cancel()
    return f"{piped}\n\n{text}" if piped.strip() else text


def _has_pipe() -> bool:
    """Or a file. A device is neither: a terminal, or the /dev/null that nohup opens for writing."""
    return sys.stdin is not None and not stat.S_ISCHR(os.fstat(sys.stdin.fileno()).st_mode)


def _checked_argument(text: str, what: str) -> str:
    original = os.fsencode(text)  # the argument's bytes, which may not be valid text
    return _not_blank(_decode(original, what), what)


def read_text_file(path: Path) -> str:
    with path.open("rb") as source:
        return _not_blank(_read(source, "the text", path), "the text")


def _read(source: BinaryIO, what: str, path: Path | None) -> str:
    data = source.read(MAX_PROMPT_BYTES + 1)
    if len(data) > MAX_PROMPT_BYTES:
        raise ValueError(f"{path or what} has more than {MAX_PROMPT_BYTES:,} bytes, which is the limit for {what}")
    return _decode(data, what).replace("\r\n", "\n").replace("\r", "\n")


def open_input(path: Path | None, may_use_stdin: bool) -> BinaryIO:
    """The file, or else a pipe on standard input."""
    if path is not None:
        return path.open("rb")
    advice = "give a prompt with --prompt or --prompt-file"
    if not may_use_stdin:
        raise ValueError(advice)
    if not _has_pipe():
        raise ValueError(f"{advice}, or through a pipe")
    # Python would close its own reader as it exits, and abort if a thread were still waiting in it.
    return cast(Any, sys.stdin).detach()


def _decode(data: bytes, what: str) -> str:
    """Decodes UTF-8, or UTF-16 with a byte order mark."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{what} is not UTF-8 text: {error}") from None


def _not_blank(text: str, what: str) -> str:
    if not text.strip():
        raise ValueError(f"{what} is empty")
    return text
