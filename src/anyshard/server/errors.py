"""Errors, in the shape that OpenAI's clients read."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from anyshard.chat.messages import BadMessage
from anyshard.chat.prompts import PromptTooLong

HUNG_UP = 499  # nginx's status for a client that has left. Only the log sees it.
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 413: {"Connection": "close"}, 429: {"Retry-After": "1"}}
_ROUTES = "of the OpenAI API, this server has /v1/chat/completions, /v1/completions and /v1/models"
_LONGEST_TEXT = 1000  # a message may quote the request
_LINGER_SECONDS = 5


class ApiError(HTTPException):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(status, message[:_LONGEST_TEXT], _HEADERS.get(status))
        self.param, self.code = param and param[:_LONGEST_TEXT], code


def body_of(error: HTTPException) -> dict[str, Any]:
    kind = "server_error" if error.status_code >= 500 else _TYPES.get(error.status_code, "invalid_request_error")
    param, code = (error.param, error.code) if isinstance(error, ApiError) else (None, None)
    return {"error": {"message": error.detail, "type": kind, "param": param, "code": code}}


class _LingeringResponse(JSONResponse):
    """Answers at once, and then reads on. A client that is still sending would otherwise see only a reset."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        with suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_SECONDS):
                while (await receive()).get("more_body"):
                    pass
        await send({"type": "http.response.body"})


def handle_errors(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> JSONResponse:
        if not isinstance(error, HTTPException):
            error = ApiError(500, "the server failed on this request: its log has the cause")
        elif error.status_code == 404 and not isinstance(error, ApiError):
            error = ApiError(404, f"there is no route {request.scope['path']:.100}: {_ROUTES}")
        kind = _LingeringResponse if error.status_code == 413 else JSONResponse
        return kind(body_of(error), error.status_code, error.headers)

    app.add_exception_handler(HTTPException, respond)
    app.add_exception_handler(Exception, respond)


@contextmanager
def refusing_bad_input() -> Iterator[None]:
    """Turns what pydantic and the engine raise for a bad request into status 400."""
    try:
        yield
    except ValidationError as error:
        raise _first_fault(error) from None
    except PromptTooLong as error:  # LiteLLM knows this error by its first words, and other clients by its code
        raise ApiError(400, f"the prompt is too long: {error}", code="context_length_exceeded") from None
    except BadMessage as error:
        raise ApiError(400, str(error), param=error.place) from None
    except (TypeError, ValueError) as error:
        raise ApiError(400, str(error)) from None


def _first_fault(error: ValidationError) -> ApiError:
    fault = error.errors(include_url=False, include_input=False)[0]
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in fault["loc"]).removeprefix(".")
    if fault["type"] == "extra_forbidden":
        return ApiError(400, f"{param} is not supported", param=param, code="unsupported_parameter")
    message = fault["msg"].removeprefix("Value error, ")
    return ApiError(400, f"{param or 'the body'}: {message}", param=param or None)
