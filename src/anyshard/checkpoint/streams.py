"""Whole reads and writes on files, pipes and sockets, which may each do only part of what they are asked."""

import io
from typing import Any

from anyshard.store.file_header import CheckpointError

_MAX_BUFFERED_BYTES = 1 << 17
_READ_STEP_BYTES = 1 << 20


def _require_binary(stream: object, *methods: str) -> None:
    if isinstance(stream, io.TextIOBase) or not any(hasattr(stream, method) for method in methods):
        raise TypeError(f"expected a path, a socket or an open binary file, not a {type(stream).__name__}")


class Sink:
    """Writes all the bytes that it is given to a file or a socket, and joins small writes into one."""

    def __init__(self, stream: Any) -> None:
        _require_binary(stream, "send", "write")
        self._stream = stream
        self._buffered = bytearray()
        self._send = stream.write if hasattr(stream, "write") else stream.send

    def write(self, data: memoryview) -> None:
        if len(self._buffered) + len(data) > _MAX_BUFFERED_BYTES:
            self._drain()
            self._write_all(data)
        else:
            self._buffered += data

    def flush(self) -> None:
        self._drain()
        if hasattr(self._stream, "flush"):
            self._stream.flush()

    def _drain(self) -> None:
        buffered, self._buffered = self._buffered, bytearray()
        self._write_all(memoryview(buffered))

    def _write_all(self, data: memoryview) -> None:
        while data:
            count = self._send(data)
            if count == 0 or (count is None and isinstance(self._stream, io.RawIOBase)):
                raise BlockingIOError("the stream took no bytes: it must be a blocking one")
            if count is None:  # a file-like object that reports no count has taken everything
                return
            data = data[count:]


class Source:
    """Reads from a file or a socket. It never reads ahead, so the next object in the stream stays where it is."""

    def __init__(self, stream: Any) -> None:
        _require_binary(stream, "recv_into", "readinto", "read")
        name = getattr(stream, "name", None) or getattr(stream, "path", None)
        self.name = name if isinstance(name, str) else "the stream"
        self._stream = stream
        self._read_into = getattr(stream, "recv_into", None) or getattr(stream, "readinto", self._through_read)

    def _through_read(self, buffer: memoryview) -> int | None:
        """Does the work of `readinto` for a stream that has only `read`."""
        data = self._stream.read(len(buffer))
        if data is None:
            return None
        buffer[: len(data)] = data
        return len(data)

    def _fill(self, buffer: memoryview) -> int:
        """Reads until `buffer` is full or the stream ends, and returns the number of bytes read."""
        done = 0
        while done < len(buffer):
            try:
                count = self._read_into(buffer[done:])
            except NotImplementedError:  # a raw stream that defines read alone
                count = self._through_read(buffer[done:])
            except EOFError as error:  # from a decompressor; it must not pass for a clean end
                raise CheckpointError(f"{self.name} is cut short: {error}") from None
            if count is None:
                raise BlockingIOError("the stream has no bytes ready: it must be a blocking one")
            if not count:
                break
            done += count
        return done

    def read(self, count: int) -> bytes:
        """Reads up to `count` bytes. It goes in steps, so that a false count in a damaged file costs no memory."""
        result = bytearray()
        while len(result) < count:
            buffer = bytearray(min(_READ_STEP_BYTES, count - len(result)))
            filled = self._fill(memoryview(buffer))
            result += buffer[:filled]
            if filled < len(buffer):
                break
        return bytes(result)

    def read_into(self, buffer: memoryview, what: str) -> None:
        """Fills all of `buffer`. If the stream ends first, the error says that it ended within `what`."""
        if self._fill(buffer) < len(buffer):
            raise CheckpointError(f"{self.name} is cut short, within {what}")
