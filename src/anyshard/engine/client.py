"""The side of an engine that its callers see. Any thread may use it."""

import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from queue import SimpleQueue
from typing import Self

from anyshard._progress import Progress, no_progress
from anyshard.chat.grammars import Grammars, grammar_of
from anyshard.chat.prompts import ChatTokens, PromptTooLong
from anyshard.engine.commands import Answer, Cancel, Command, Prompt, Timing, Update
from anyshard.engine.core import Engine
from anyshard.engine.executor import Executor
from anyshard.engine.loading import Loader
from anyshard.engine.options import Options

Receiver = Callable[[Update], None]  # it runs on one of the engine's threads, and must not wait
# Where a prompt is not read in chunks, all its logits come at once. This many take 1 GiB.
_MOST_LOGITS = 1 << 28


class _Mailboxes:
    """The receiver of each request that has not ended. It takes no lock, so a finalizer may use it."""

    def __init__(self) -> None:
        self._receivers: dict[int, Receiver] = {}
        self.ending: str | None = None

    def open(self, request: int, receiver: Receiver) -> None:
        self._receivers[request] = receiver
        if self.ending is not None:  # only now, or the engine could end in between and leave it waiting forever
            self._receivers.pop(request, None)
            raise RuntimeError(self.ending)

    def on_updates(self, updates: list[Update]) -> None:
        for update in updates:
            is_last = update.outcome is not None
            receiver = self._receivers.pop(update.id, None) if is_last else self._receivers.get(update.id)
            if receiver is not None:
                receiver(update)

    def on_failure(self, error: object) -> None:
        self.end(f"the model can answer no more: {error}")

    def end(self, reason: str) -> None:
        self.ending = self.ending or reason
        self.on_updates([Update(request, "", RuntimeError(self.ending)) for request in list(self._receivers)])


class Stream:
    """An answer that is on its way. Iterating gives its text in pieces. Closing or dropping it cancels the rest."""

    def __init__(
        self, client: "Client", request: int, updates: SimpleQueue[Update], commands: SimpleQueue[Command]
    ) -> None:
        self._client = client  # which would close if nothing else held it
        self._updates = updates
        self._last: Update | None = None
        self._cancel = weakref.finalize(self, commands.put, Cancel(request))

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        while self._last is None:
            self._client._require_own_process()
            update = self._updates.get()
            if update.outcome is not None:
                self._last = update
                self._cancel.detach()
                self._updates.put(update._replace(text=""))  # for any other thread that waits here
            if update.text:
                return update.text
        if isinstance(self._last.outcome, Exception):
            raise self._last.outcome
        raise StopIteration

    def answer(self) -> Answer:
        """Waits for the end, and returns the whole answer."""
        for _ in self:
            pass
        assert self._last is not None and isinstance(self._last.outcome, Answer)
        return self._last.outcome

    def close(self) -> None:
        """Cancels the rest of the answer. Any thread may call it."""
        self._cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Client:
    """Runs an engine on a thread of this process, and hands it prompts."""

    def __init__(self, loader: Loader, progress: Progress = no_progress) -> None:
        self.encoder, self._mailboxes = loader.encoder(), _Mailboxes()
        self._ids, self._process, self._commands = itertools.count(), os.getpid(), SimpleQueue[Command]()
        backends = loader.backends(progress)
        executor = loader.start(backends, progress)
        self.info, self.sizes = executor.info, backends[0].sizes
        self.grammars = Grammars(self.encoder.tokenizer, self.info.vocabulary, self.encoder.rules.end_tokens)
        for monitor in executor.monitors:  # the engine's own thread would notice a loss only once its step is done
            monitor.on_loss(self._mailboxes.on_failure)
        arguments = Engine(loader.settings, self.encoder, self.grammars), executor, self._commands, self._mailboxes
        thread = threading.Thread(target=_serve, args=arguments, name="anyshard engine", daemon=True)
        thread.start()
        self.close = weakref.finalize(self, _close, thread, self._commands, self._mailboxes, self._process)

    @property
    def ending(self) -> str | None:
        """Why the model can answer no more, if that is so."""
        return self._mailboxes.ending

    def start(self, prompts: Sequence[list[int]], options: Options, *, streams: bool) -> list[Stream]:
        """Starts all of these encoded prompts, or none."""
        prepared = [self.prepare(tokens, options, streams=streams) for tokens in prompts]
        queues: list[SimpleQueue[Update]] = [SimpleQueue() for _ in prompts]
        result = [Stream(self, each.id, queue, self._commands) for each, queue in zip(prepared, queues)]
        self.submit(prepared, [queue.put for queue in queues])
        return result

    def prepare(
        self,
        tokens: list[int],
        options: Options,
        *,
        streams: bool,
        grammar: str | None = None,
        shows_special_tokens: bool = False,
        cache_key: str = "",
    ) -> Prompt:
        """Raises unless the engine can take this prompt. A `grammar` counts in place of the options' format."""
        self._require_own_process()
        self._require_room(len(tokens), options)
        if (largest := max(options.logit_bias or [0])) >= self.info.vocabulary:
            raise ValueError(f"logit_bias has the id {largest}, outside the vocabulary of {self.info.vocabulary}")
        grammar = grammar or grammar_of(options.response_format)
        if options.stop or grammar:
            self.encoder.require_tokenizer()
        if grammar:
            self.grammars.check(grammar)
        starts = tokens.message_starts if isinstance(tokens, ChatTokens) else ()
        return Prompt(next(self._ids), list(tokens), options, streams, grammar, shows_special_tokens, starts, cache_key)

    def _require_own_process(self) -> None:
        if os.getpid() != self._process:
            raise RuntimeError("a model that was loaded before a fork can be used only by the process that loaded it")

    def submit(self, prompts: list[Prompt], receivers: Sequence[Receiver]) -> None:
        """Starts prepared prompts, and does not wait. Each one's receiver gets updates until one has an outcome.

        Together they take turns with the prompts of other calls.
        """
        for prompt, receiver in zip(prompts, receivers):
            self._mailboxes.open(prompt.id, receiver)
        self._commands.put(prompts)

    def cancel(self, prompt: Prompt) -> None:
        self._commands.put(Cancel(prompt.id))

    @staticmethod
    def timing_of(stream: Stream) -> Timing:
        """The timing of an answer that has ended. It is not on `Stream`, whose names are public."""
        assert stream._last is not None and stream._last.timing is not None
        return stream._last.timing

    def _require_room(self, tokens: int, options: Options) -> None:
        for limit, holder in (self.info.context_length, "context"), (self.info.cache_tokens, "cache's budget"):
            if tokens >= limit:
                raise PromptTooLong(f"the prompt has {tokens} tokens, and the {holder} holds {limit} with the answer")
        most = _MOST_LOGITS // self.info.vocabulary
        if options.prompt_logprobs and not self.info.abilities.chunks_prefill and tokens > most:
            raise ValueError(
                f"the prompt has {tokens} tokens, and as this model reads it in one piece, "
                f"at most {most} can have their log-probabilities"
            )


def _serve(engine: Engine, executor: Executor, commands: SimpleQueue[Command], mailboxes: _Mailboxes) -> None:
    try:
        engine.serve(executor, commands, mailboxes.on_updates)
    except BaseException as error:
        mailboxes.on_failure(error)


def _close(thread: threading.Thread, commands: SimpleQueue[Command], mailboxes: _Mailboxes, process: int) -> None:
    if os.getpid() == process:
        mailboxes.end("the model has been closed")
        commands.put(None)
        if thread is not threading.current_thread():  # where the garbage collector may have run
            thread.join()
