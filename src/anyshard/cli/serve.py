"""anyshard serve"""

import os
import secrets
import signal
import socket
from contextlib import ExitStack
from typing import Annotated

import typer

from anyshard._extras import require_extra
from anyshard.cli import display, flags, startup
from anyshard.engine.settings import Settings

_PACKAGES = ("fastapi", "prometheus_client", "uvicorn")


@flags.with_flags("settings", startup.model_flags)
def serve(
    settings: Settings,
    host: Annotated[str, typer.Option(help="The address to listen on. 0.0.0.0 lets other hosts in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(help="What clients must send as a bearer token.  [default: $ANYSHARD_API_KEY]")
    ] = None,
    no_api_key: Annotated[
        bool, typer.Option("--no-api-key", help="Make no key, even where other hosts can reach the server.")
    ] = False,
    served_model_name: Annotated[
        str | None, typer.Option(help="What clients call the model.  [default: MODEL]")
    ] = None,
    max_queue: Annotated[int, typer.Option(min=1, help="How many answers may wait or run at once.")] = 512,
) -> None:
    """Serve a model behind the OpenAI API, with a chat page."""
    require_extra("serve", "serving", *_PACKAGES)
    if api_key is None:  # typer would take an empty variable for none, and leave the server open
        api_key = os.environ.get("ANYSHARD_API_KEY")
    if api_key is not None and not (api_key and all("!" <= character <= "~" for character in api_key)):
        raise ValueError("an API key must be printable ASCII with no spaces, and not empty")
    if api_key is not None and no_api_key:
        raise ValueError("--no-api-key cannot go with --api-key or ANYSHARD_API_KEY")
    from anyshard.server import listening
    from anyshard.server.access import Access, is_loopback
    from anyshard.server.app import create_app
    from anyshard.server.served_model import ServedModel

    log = display.console(stderr=True)
    if not startup.is_first_rank():  # torchrun signals all ranks, and the first needs the others to finish its requests
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, _wait_for_the_first_rank)
    with ExitStack() as stack:
        listener: socket.socket | None = None

        def take_port(encoder: object) -> None:
            nonlocal listener
            listener = stack.enter_context(listening.listen(host, port))

        client = stack.enter_context(startup.loaded_model(settings, log, take_port))
        if client and listener:
            is_on_loopback = is_loopback(listener.getsockname()[0])
            if not is_on_loopback and api_key is None and not no_api_key:
                api_key = secrets.token_urlsafe(24)
                log.print(f"API key: {api_key}\nSet ANYSHARD_API_KEY to choose one, or give --no-api-key for none")
            access = Access(api_key, is_on_loopback)
            ranks = [each._asdict() for each in startup.summarize_loaded(client)]
            model = ServedModel(served_model_name or settings.model, client, ranks)
            listening.run(create_app(model, access, max_queue), client, listener)


def _wait_for_the_first_rank(*_: object) -> None:
    if os.environ.get("LOCAL_RANK") == "0":
        os.write(2, b"this host's ranks end with the server: stop that on the first host\n")
