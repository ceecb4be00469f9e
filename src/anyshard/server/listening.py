"""Listens on a port, and runs the routes until a signal comes or the model fails."""

import asyncio
import logging
import signal
import socket
from types import FrameType

import uvicorn
from fastapi import FastAPI

from anyshard.engine.client import Client
from anyshard.server.request_log import logger

# Longer than clients and proxies keep an idle connection, or they could send on one that is just being closed.
_KEEP_ALIVE_SECONDS = 75
_UNREAD_SECONDS = 60
_TICK_SECONDS = 0.5  # uvicorn's own ten ticks a second take 0.2% of a core


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    # Connections inherit these. A token is sent at once, and a client that takes no more data is dropped.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _UNREAD_SECONDS)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, client: Client) -> None:
        super().__init__(config)
        self._client = client

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            logger.info(f"listening on {url_of(listener)}")

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second Ctrl-C fails the running requests. uvicorn's own way, which a third takes, prints tracebacks."""
        if self.should_exit and sig == signal.SIGINT and self._client.ending is None:
            self._client.close()
        else:
            super().handle_exit(sig, frame)

    async def main_loop(self) -> None:
        while not await self.on_tick(0) and self._client.ending is None:
            await asyncio.sleep(_TICK_SECONDS)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        logger.info("stopping once the running requests have ended")
        await super().shutdown(sockets)


def run(app: FastAPI, client: Client, listener: socket.socket) -> None:
    """Returns once a signal has come and the running requests have ended. Raises if the model fails."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    for each, level in (logger, logging.INFO), (logging.getLogger("uvicorn"), logging.WARNING):
        each.addHandler(handler)
        each.setLevel(level)
        each.propagate = False
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    # uvicorn raises the signal again when it is done, which would end this process before the ranks are dismissed.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _Server(config, client).run([listener])
    if client.ending:
        raise RuntimeError(client.ending)
