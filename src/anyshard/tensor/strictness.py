"""The two blocks that change what sharded tensors accept."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

# One entry for each block that is open. They are not by thread, since a GPU's backward pass runs on its own.
_open_blocks: list[str] = []


def strict() -> AbstractContextManager[None]:
    """Inside, an op that has no rule raises, where it would otherwise be gathered with a warning.

    Plain tensors that `implicit_replication` lets in are compared between the ranks at once, in a compiled graph too.
    """
    return _block("strict")


def implicit_replication() -> AbstractContextManager[None]:
    """Inside, a plain tensor beside a sharded one counts as replicated. It must be the same on all ranks."""
    return _block("implicit_replication")


def is_strict() -> bool:
    return "strict" in _open_blocks


def replicates_implicitly() -> bool:
    return "implicit_replication" in _open_blocks


@contextmanager
def _block(name: str) -> Iterator[None]:
    _open_blocks.append(name)
    try:
        yield
    finally:
        _open_blocks.remove(name)
