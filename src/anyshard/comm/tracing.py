"""A record of the collectives that this rank takes part in."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Collective:
    kind: str
    op: str  # what needed it, such as "aten.mm.default"; empty for a direct call
    ranks: int
    bytes_sent: int


@dataclass(eq=False)
class Trace:
    collectives: list[Collective] = field(default_factory=list)

    @property
    def bytes_sent(self) -> int:
        return sum(collective.bytes_sent for collective in self.collectives)

    def __str__(self) -> str:
        rows = [("op", "collective", "ranks", "bytes sent")]
        rows += [(c.op or "-", c.kind, str(c.ranks), f"{c.bytes_sent:,}") for c in self.collectives]
        rows.append(("total", str(len(self.collectives)), "", f"{self.bytes_sent:,}"))
        op, kind, ranks, sent = (max(map(len, column)) for column in zip(*rows))
        return "\n".join(f"{a:{op}}  {b:{kind}}  {c:>{ranks}}  {d:>{sent}}" for a, b, c, d in rows)


# Not per thread: autograd runs a GPU's backward pass on a thread of its own.
_open: list[Trace] = []
_op: ContextVar[object] = ContextVar("op", default="")


@contextmanager
def trace() -> Iterator[Trace]:
    """Records this rank's collectives, and the bytes that it hands to them for other ranks."""
    log = Trace()
    _open.append(log)
    try:
        yield log
    finally:
        _open.remove(log)


@contextmanager
def on_behalf_of(op: object) -> Iterator[None]:
    """Credits the collectives inside to `op`, unless an outer op has claimed them."""
    token = _op.set(_op.get() or op)
    try:
        yield
    finally:
        _op.reset(token)


def record(kind: str, ranks: int, bytes_sent: int) -> None:
    for log in _open:
        log.collectives.append(Collective(kind, str(_op.get()), ranks, bytes_sent))
