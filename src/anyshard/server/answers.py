"""Starts answers on the engine, up to a limit, and brings their updates to the event loop."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from anyshard.engine.client import Client
from anyshard.engine.commands import Answer, Prompt, Update
from anyshard.server.errors import HUNG_UP, ApiError
from anyshard.server.metrics import Metrics


class Answers:
    """The answers of one request. Their updates wait here, so the engine never waits for a reader."""

    def __init__(self, client: Client, prompts: list[Prompt], per_prompt: int) -> None:
        """Each run of `per_prompt` prompts has the same tokens."""
        self._client, self._prompts, self._per_prompt = client, prompts, per_prompt
        self._unfinished = set(range(len(prompts)))
        self._lengths, self._reused = [0] * len(prompts), [0] * len(prompts)
        self._unread: list[tuple[int, Update]] = []
        self._has_news = asyncio.Event()
        self.error: ApiError | None = None

    def receive(self, index: int, update: Update) -> None:
        self._lengths[index] = max(self._lengths[index], update.length)
        if update.outcome is not None:
            self._unfinished.discard(index)
        if isinstance(update.outcome, Exception):
            self._fail(ApiError(503 if self._client.ending else 500, str(update.outcome)))
        elif isinstance(update.outcome, Answer):
            self._reused[index] = update.outcome.reused_tokens
        if self.error is None:
            self._unread.append((index, update))
            self._has_news.set()

    async def __aiter__(self) -> AsyncIterator[list[tuple[int, Update]]]:
        """Gives the updates that have come since the last time, each with its answer's index."""
        while self._unfinished or self._unread or self.error:
            if self._unread:
                updates, self._unread = self._unread, []
                yield updates
            elif self.error:
                raise self.error
            else:
                self._has_news.clear()
                await self._has_news.wait()

    def cancel(self) -> None:
        """Ends the unfinished answers, as no one will read them."""
        if self._unfinished:
            self._fail(ApiError(HUNG_UP, "the client hung up"))

    def _fail(self, error: ApiError) -> None:
        if self.error is None:
            self.error = error
            self._has_news.set()
            for index in self._unfinished:
                self._client.cancel(self._prompts[index])

    def usage(self) -> dict[str, Any]:
        prompt_tokens = sum(len(prompt.tokens) for prompt in self._prompts[:: self._per_prompt])
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": sum(self._lengths),
            "total_tokens": prompt_tokens + sum(self._lengths),
            "prompt_tokens_details": {"cached_tokens": sum(self._reused[:: self._per_prompt])},
        }


class AnswerQueue:
    """Has a place for each answer that waits or runs. Only the event loop's thread may use it."""

    def __init__(self, client: Client, places: int, metrics: Metrics) -> None:
        self._client, self.places, self._metrics = client, places, metrics
        self._taken = 0
        metrics.answers.set_function(lambda: self._taken)

    @contextmanager
    def place_for_checking(self) -> Iterator[None]:
        """Checking a request takes time too, so a full queue refuses it before that."""
        self._require_room(1)
        self._taken += 1
        try:
            yield
        finally:
            self._taken -= 1

    def start(self, prompts: list[Prompt], per_prompt: int) -> Answers:
        answers, loop = Answers(self._client, prompts, per_prompt), asyncio.get_running_loop()

        def pass_on(index: int, update: Update) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._receive, answers, index, update)

        self._require_room(len(prompts))
        try:
            self._client.submit(prompts, [partial(pass_on, index) for index in range(len(prompts))])
        except RuntimeError as error:
            raise ApiError(503, str(error)) from None
        self._taken += len(prompts)
        return answers

    def _require_room(self, count: int) -> None:
        if self._taken + count > self.places:
            message = f"the server's queue of {self.places} answers is full: try again later"
            raise ApiError(429, message, code="rate_limit_exceeded")

    def _receive(self, answers: Answers, index: int, update: Update) -> None:
        if update.outcome is not None:
            self._taken -= 1
            self._metrics.count_answer(update)
        answers.receive(index, update)
