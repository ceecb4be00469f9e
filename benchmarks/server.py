"""Starts `anyshard serve`, and talks to it with a client that costs next to nothing."""

import asyncio
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil

_LOADING_SECONDS = 300


class Server(NamedTuple):
    port: int
    processes: list[psutil.Process]  # with the ranks'
    log: Path

    async def send(self, route: str, body: dict | bytes) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        """With HTTP/1.0, a response is plain bytes until the connection ends."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port, limit=1 << 26)
        writer.write(f"POST /v1/{route} HTTP/1.0\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n".encode())
        writer.write(data)
        return reader, writer

    async def messages(self, route: str, body: dict) -> AsyncIterator[dict]:
        """The chunks of a stream, or else the one response."""
        reader, writer = await self.send(route, body)
        head = await reader.readuntil(b"\r\n\r\n")
        assert head.split()[1] == b"200", head + await reader.read()
        async for line in reader:
            if line.startswith((b"{", b"data: {")):
                yield json.loads(line.removeprefix(b"data: "))
        writer.close()


@contextmanager
def serving(*arguments: object, **variables: str) -> Iterator[Server]:
    command = [sys.executable, "-m", "anyshard", "serve", "--port", "0", *map(str, arguments)]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log, env=os.environ | variables) as run:
        try:
            path, deadline = Path(log.name), time.monotonic() + _LOADING_SECONDS
            while not (found := re.search(r"listening on \S+:(\d+)\n", path.read_text())):
                assert run.poll() is None and time.monotonic() < deadline, path.read_text()
                time.sleep(0.1)
            process = psutil.Process(run.pid)
            yield Server(int(found[1]), [process, *process.children()], path)
        finally:
            run.kill()
