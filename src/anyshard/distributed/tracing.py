"""A record of the collectives that this rank takes part in."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Collective:
    """One collective, as this rank saw it."""

    kind: str
    op: str  # what needed it, such as "aten.mm.default"; empty for a direct call
    ranks: int
    bytes_sent: int


@dataclass(eq=False)
class Trace:
    """The collectives that ran inside a `trace` block. It prints as a table."""

    collectives: list[Collective] = field(default_factory=list)

    @property
    def bytes_sent(self) -> int:
        return sum(collective.bytes_sent for collective in self.collectives)

    def __str__(self) -> str:
        rows = [("op", "collective", "ranks", "bytes sent")]
        rows += [(c.op or "-", c.kind, str(c.ranks), f"{c.bytes_sent:,}") for c in self.collectives]
        rows.append(("total", str(len(self.collectives)), "", f"{self.bytes_sent:,}"))
        op_width, kind_width, ranks_width, sent_width = (max(map(len, column)) for column in zip(*rows))
        return "\n".join(
            f"{op:{op_width}}  {kind:{kind_width}}  {ranks:>{ranks_width}}  {sent:>{sent_width}}"
            for op, kind, ranks, sent in rows
        )


# Not per thread: autograd runs a GPU's backward pass on a thread of its own.
_open_traces: list[Trace] = []
_op: ContextVar[object] = ContextVar("op", default="")


@contextmanager
def trace() -> Iterator[Trace]:
    """Records this rank's collectives, and the bytes that it hands to them for other ranks."""
    log = Trace()
    _open_traces.append(log)
    try:
        yield log
    finally:
        _open_traces.remove(log)


@contextmanager
def on_behalf_of(op: object) -> Iterator[None]:
    """Credits the collectives inside to `op`, unless an outer op has claimed them."""
    token = _op.set(_op.get() or op)
    try:
        yield
    finally:
        _op.reset(token)


def is_tracing() -> bool:
    return bool(_open_traces)


def record(kind: str, ranks: int, bytes_sent: int) -> None:
    for log in _open_traces:
        log.collectives.append(Collective(kind, str(_op.get()), ranks, bytes_sent))
