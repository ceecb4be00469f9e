"""Lets ranks compare values and share errors, over any all-gather."""

import json
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

import xxhash


class Consensus(ABC):
    rank: int
    size: int

    @abstractmethod
    def all_gather_json(self, value: Any) -> list[Any]:
        """Returns every rank's value. The values travel as JSON, so tuples come back as lists."""

    @property
    def job_rank(self) -> int:
        """This rank's number in the whole job."""
        return self.rank

    def any_rank(self, flag: bool) -> bool:
        return any(self.all_gather_json(flag))

    def require_same(self, what: str, value: Any) -> None:
        """Raises on every rank unless all give the same value."""
        self.check_same(what, self.all_gather_json(value))

    def require_same_entries(self, what: str, entries: dict[str, Any]) -> None:
        """As `require_same`, but the error names the first entry that differs."""
        digest = xxhash.xxh3_128_hexdigest(json.dumps(entries).encode())
        if len(set(self.all_gather_json(digest))) == 1:
            return
        entries_by_rank = self.all_gather_json(entries)
        all_names = dict.fromkeys(name for each in entries_by_rank for name in each)
        for name in all_names:
            self.check_same(f"{name} of {what}", [each.get(name) for each in entries_by_rank])

    @staticmethod
    def check_same(what: str, values: list[Any]) -> None:
        """Raises unless the ranks' values, which have been gathered already, are all equal."""
        for rank, value in enumerate(values):
            if value != values[0]:
                raise ValueError(f"the ranks disagree on {what}: rank 0 has {values[0]}, rank {rank} has {value}")

    @contextmanager
    def shared_errors(self) -> Iterator[None]:
        """Wraps a step that has no collectives. If it raises on any rank, it raises on all."""
        error = None
        try:
            yield
        except Exception as caught:
            error = caught
        if self.any_rank(error is not None):
            self.raise_first_error(error)

    def raise_first_error(self, error: Exception | None) -> NoReturn:
        """All ranks call this once they know that some have failed, each with its own error if it has one."""
        report = None if error is None else _ErrorReport.of(error, self.job_rank)
        reports = self.all_gather_json(report)
        first_rank = next(rank for rank, each in enumerate(reports) if each is not None)
        # Where this rank's own error is the same as the first, it is kept for its traceback.
        if error is None or not _ErrorReport(*reports[first_rank]).is_of(error):
            error = _ErrorReport(*reports[first_rank]).rebuild()
        raise error


class _ErrorReport(NamedTuple):
    """Describes an exception in a form that can travel to other ranks as JSON."""

    classes: list[tuple[str, str]]  # the module and name of its class, and then of each base
    message: str
    errno: int | None
    rank: int  # in the whole job

    @staticmethod
    def of(error: Exception, rank: int) -> "_ErrorReport":
        classes = [(kind.__module__, kind.__name__) for kind in type(error).__mro__]
        return _ErrorReport(classes, str(error), error.errno if isinstance(error, OSError) else None, rank)

    def is_of(self, error: Exception) -> bool:
        return (type(error).__name__, str(error)) == (self.classes[0][1], self.message)

    def rebuild(self) -> Exception:
        """Makes an exception of the nearest class that is loaded here, so that `except` acts alike on all ranks."""
        message = f"rank {self.rank} failed: {self.message}"
        for module, name in self.classes:
            kind = vars(sys.modules[module]).get(name) if module in sys.modules else None
            if not (isinstance(kind, type) and issubclass(kind, Exception)):
                continue
            try:
                error = kind(message)
            except TypeError:  # a few classes take more than a message
                continue
            if isinstance(error, OSError):
                error.errno = self.errno
            return error
        return RuntimeError(message)


_MAX_CAUSE_LENGTH = 2000


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:_MAX_CAUSE_LENGTH]
