"""The routes."""

import asyncio
import base64
import hashlib
import re
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib import resources
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import HTMLResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import ClientDisconnect

from anyshard.server.access import Access
from anyshard.server.answers import AnswerQueue, Answers
from anyshard.server.chat_completions import prepare_chat
from anyshard.server.completions import prepare_completion
from anyshard.server.errors import HUNG_UP, ApiError, handle_errors, refusing_bad_input
from anyshard.server.metrics import Metrics
from anyshard.server.replies import Reply
from anyshard.server.request_log import RequestLog
from anyshard.server.served_model import ServedModel

MAX_BODY_BYTES = 4 << 20
BODY_SECONDS = 30


async def _cleanup() -> AsyncIterator[ExitStack]:
    """Gives a route a stack that unwinds once its response has been sent, or given up."""
    with ExitStack() as stack:
        yield stack


Cleanup = Annotated[ExitStack, Depends(_cleanup)]


def create_app(model: ServedModel, access: Access, max_queue: int) -> FastAPI:
    metrics, created = Metrics(), int(time.time())
    queue = AnswerQueue(model.client, max_queue, metrics)
    checkers = ThreadPoolExecutor(max_queue)  # one for each place, so that those who wait for a schema hold up no other
    # FastAPI's own pages would fetch scripts from elsewhere.
    app = FastAPI(openapi_url=None, dependencies=[Depends(access.refuse_other_sites)])
    keyed = APIRouter(dependencies=[Depends(access.require_key)])
    page = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")

    @app.get("/")
    async def chat_page() -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": _policy_for(page)})

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> dict[str, str]:
        if model.client.ending:
            raise ApiError(503, "the model can answer no more")
        return {"status": "ok"}

    @keyed.get("/metrics")
    async def prometheus_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @keyed.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [await describe_model(model.name)]}

    @keyed.get("/v1/models/{name:path}")
    async def describe_model(name: str) -> dict[str, Any]:
        model.require_name(name)
        standard = {"id": model.name, "object": "model", "created": created, "owned_by": "anyshard"}
        return standard | {"max_model_len": model.longest, "kernel": model.client.info.kernel, "ranks": model.ranks}

    @keyed.post("/v1/chat/completions")
    async def chat(request: Request, cleanup: Cleanup) -> Response:
        return await answer(request, prepare_chat, cleanup)

    @keyed.post("/v1/completions")
    async def complete(request: Request, cleanup: Cleanup) -> Response:
        return await answer(request, prepare_completion, cleanup)

    async def answer(
        request: Request, prepare: Callable[[ServedModel, bytes, int], Reply], cleanup: ExitStack
    ) -> Response:
        data = await _read_body(request)
        with queue.place_for_checking(), refusing_bad_input():
            reply = await asyncio.get_running_loop().run_in_executor(checkers, prepare, model, data, queue.places)
        answers = request.state.answers = queue.start(reply.prompts, reply.body.n)
        cleanup.callback(answers.cancel)
        cleanup.callback(asyncio.create_task(_cancel_on_hang_up(request, answers)).cancel)
        return await reply.respond(answers)

    app.include_router(keyed)
    app.add_middleware(RequestLog, metrics=metrics)
    handle_errors(app)
    return app


async def _read_body(request: Request) -> bytes:
    """Reads a body, up to a size and a time. FastAPI's own limit would not answer in OpenAI's shape."""
    too_large = ApiError(413, f"a body may have {MAX_BODY_BYTES:,} bytes, and this one has more")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for piece in request.stream():
                data += piece
                if len(data) > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within {BODY_SECONDS} seconds") from None
    except ClientDisconnect:
        raise ApiError(HUNG_UP, "the client hung up") from None
    return bytes(data)


async def _cancel_on_hang_up(request: Request, answers: Answers) -> None:
    await request.receive()  # after the body, only the end of the connection can come
    answers.cancel()


def _policy_for(page: str) -> str:
    """The page may run its own script and style, and call this server. It can load nothing, and cannot be framed."""
    rules = ["default-src 'none'", "connect-src 'self'", "img-src data:", "frame-ancestors 'none'"]
    for tag, code in re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()
        rules.append(f"{tag}-src 'sha256-{digest}'")
    return "; ".join(rules)
