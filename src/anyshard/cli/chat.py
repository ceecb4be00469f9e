"""anyshard chat"""

import importlib
import re
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from rich.console import Console

from anyshard.cli import display, flags, startup
from anyshard.cli.inputs import Template
from anyshard.engine.options import Options
from anyshard.engine.settings import Settings

if TYPE_CHECKING:
    from anyshard.chat.prompts import PromptEncoder
    from anyshard.engine.client import Client

_HELP = "Ctrl-C stops an answer, /clear starts anew, and /exit or Ctrl-D ends. A line that ends in \\ goes on."


@flags.with_flags("settings", startup.model_flags)
@flags.with_flags("sampling", flags.sampling_flags(default_length=1024))
def chat(settings: Settings, sampling: Options, system: flags.System = None) -> None:
    """Hold a conversation in the terminal."""
    template = Template.from_flags(applies=True, system=system)
    log = display.console(stderr=True)

    def check(encoder: "PromptEncoder") -> None:
        if not encoder.has_chat_template:
            raise ValueError(f"{settings.model} has no chat template: use `anyshard generate` to continue a text")
        template.check(encoder)

    with startup.loaded_model(settings, log, check) as client:
        if client:
            _Conversation(client, template, sampling, log).run()


class _Conversation:
    def __init__(self, client: "Client", template: Template, sampling: Options, log: Console) -> None:
        self._client, self._template, self._sampling, self._log = client, template, sampling, log
        self._messages: list[dict[str, str]] = []
        self._is_typed = sys.stdin is not None and sys.stdin.isatty()

    def run(self) -> None:
        if self._is_typed:
            with suppress(ImportError):  # which gives `input` line editing and a history
                importlib.import_module("readline")
            self._log.print(_HELP)
        while True:
            try:
                text = self._read()
                if text == "/exit":
                    return
                if text == "/clear":
                    self._messages.clear()
                elif re.fullmatch(r"/\w+", text):
                    self._log.print(f"there is no command {text}. {_HELP}")
                elif text:
                    self._answer(text)
            except KeyboardInterrupt:
                if not self._is_typed:
                    raise
                print()
            except EOFError:
                if self._is_typed:
                    print()
                return

    def _read(self) -> str:
        lines = [input("> " if self._is_typed else "")]
        while lines[-1].endswith("\\"):
            lines[-1:] = lines[-1].removesuffix("\\"), input(". " if self._is_typed else "")
        return "\n".join(lines).strip()

    def _answer(self, text: str) -> None:
        question = {"role": "user", "content": text}
        try:
            tokens = self._template.encode_messages(self._client.encoder, [*self._messages, question])
            (stream,) = self._client.start([tokens], self._sampling, streams=True)
        except ValueError as error:
            self._log.print(f"error: {error}. /clear starts a new conversation")
            return
        # What was shown of an answer that is stopped stays in the conversation.
        answer = {"role": "assistant", "content": ""}
        self._messages += [question, answer]
        with stream:
            for piece in stream:
                answer["content"] += piece
                print(display.printable(piece), end="", flush=True)
        print(flush=True)
        if stream.answer().finish_reason == "length":
            self._log.print(f"stopped after {len(stream.answer().tokens)} tokens")
