"""Puts the answers of one request into a response, whole or as server-sent events."""

import json
import time
import uuid
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from fastapi.concurrency import run_in_threadpool
from fastapi.responses import Response, StreamingResponse

from anyshard.engine.commands import Prompt, Update
from anyshard.server.answers import Answers
from anyshard.server.bodies import Body
from anyshard.server.errors import ApiError, body_of

Json = dict[str, Any]


class Choice(Protocol):
    """Writes one answer in a route's own shape."""

    def opening(self) -> Iterator[Json]:
        """What a stream has before any text."""

    def chunks(self, update: Update) -> Iterator[Json]:
        """What a stream has for one update."""

    def whole(self, update: Update) -> Json:
        """The choice of a response that is not streamed. Such an answer has only one update."""


class Names(NamedTuple):
    """What a route calls its responses."""

    id_prefix: str
    whole: str
    chunk: str


@dataclass
class Reply:
    """A request that has passed all checks. It has a choice for each prompt."""

    names: Names
    model: str
    body: Body
    prompts: list[Prompt]  # `body.n` in a row for each that the request has
    choices: Sequence[Choice]

    async def respond(self, answers: Answers) -> Response:
        if self.body.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # the latter is for nginx
            return StreamingResponse(self._events(answers), media_type="text/event-stream", headers=headers)
        last: dict[int, Update] = {}
        async for updates in answers:
            last.update(updates)
        return Response(await run_in_threadpool(self._whole, last, answers.usage()), media_type="application/json")

    def _whole(self, updates: dict[int, Update], usage: Json) -> str:
        choices = [{"index": index} | choice.whole(updates[index]) for index, choice in enumerate(self.choices)]
        return _text_of(self._header(self.names.whole) | {"choices": choices, "usage": usage})

    async def _events(self, answers: Answers) -> AsyncIterator[str]:
        header, stream_options = self._header(self.names.chunk), self.body.stream_options
        if stream_options.include_usage:
            header["usage"] = None
        # OpenAI's client needs the choices to open in order. They wait for a token, so that no one times them for one.
        chunks = [(index, chunk) for index, choice in enumerate(self.choices) for chunk in choice.opening()]
        try:
            async for updates in answers:
                if stream_options.continuous_usage_stats:
                    header["usage"] = answers.usage()
                chunks += [(index, chunk) for index, update in updates for chunk in self.choices[index].chunks(update)]
                yield "".join(_event(header | {"choices": [{"index": index} | chunk]}) for index, chunk in chunks)
                chunks = []
        except ApiError as error:  # the status has been sent
            yield _event(body_of(error))
            return
        if stream_options.include_usage:
            yield _event(header | {"choices": [], "usage": answers.usage()})
        yield "data: [DONE]\n\n"

    def _header(self, kind: str) -> Json:
        identifier = self.names.id_prefix + uuid.uuid4().hex
        return {"id": identifier, "object": kind, "created": int(time.time()), "model": self.model}


def _event(value: Json) -> str:
    return f"data: {_text_of(value)}\n\n"


def _text_of(value: Json) -> str:
    """JSON in ASCII, as some clients end a line at any of Unicode's separators."""
    return json.dumps(value, separators=(",", ":"))
