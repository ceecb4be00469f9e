"""Logs and counts each request as it ends. No text of a prompt or an answer gets here."""

import logging
import time
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from anyshard.server.answers import Answers
from anyshard.server.metrics import Metrics

logger = logging.getLogger("anyshard.server")
_LONGEST_PATH = 100


class RequestLog:
    """Middleware. A route that starts answers leaves them in the request's state."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status = time.perf_counter(), 500

        async def note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, note_status)
        finally:
            self._record(scope, status, time.perf_counter() - started)

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        answers: Answers | None = scope.get("state", {}).get("answers")
        tokens = ""
        if answers:
            status = answers.error.status_code if answers.error else status  # a stream has begun with 200
            usage = answers.usage()
            cached = usage["prompt_tokens_details"]["cached_tokens"]
            tokens = f" prompt={usage['prompt_tokens']} cached={cached} completion={usage['completion_tokens']}"
        # Only known routes are labels, or any client could add labels without end.
        self._metrics.requests.labels(getattr(scope.get("route"), "path", "unknown"), status).inc()
        peer = scope["client"][0] if scope["client"] else "-"
        path = quote(scope["path"])[:_LONGEST_PATH]
        logger.info(f"{peer} {scope['method']:.20} {path} {status} {seconds:.3f}s{tokens}")
