"""The checkpoints of a long run: a sharded directory for each saved step, of which the last few are kept."""

import os
import re
import warnings
from functools import partial
from typing import Any, NamedTuple

import torch

from anyshard.checkpoint.atomic import touch
from anyshard.checkpoint.background import BackgroundSave, finish_earlier_save
from anyshard.checkpoint.dcp import is_dcp
from anyshard.checkpoint.directories import (
    delete_checkpoint,
    is_complete,
    is_unfinished,
    load_sharded,
    mark_unfinished,
    save_directory,
    verify_checkpoint,
)
from anyshard.checkpoint.paths import Place, Url, is_link, place_of, url_within
from anyshard.distributed import world_context
from anyshard.store.file_header import CheckpointError

# An empty file of this suffix, beside a checkpoint, says that the run has since gone back to an earlier step.
_ABANDONED = ".abandoned"


class _Entry(NamedTuple):
    step: int
    name: str
    is_abandoned: bool


class Checkpoints:
    """Keeps the last `keep` checkpoints in a directory or at a URL, or all with None. Every rank makes every call."""

    def __init__(self, directory: str | os.PathLike[str], keep: int | None = 3) -> None:
        if keep is not None and (type(keep) is not int or keep < 1):
            raise ValueError(f"keep must be None or a whole number of at least 1, not {keep!r}")
        self._given, self._directory, self._keep = os.fspath(directory), place_of(directory), keep
        self._damaged: set[str] = set()  # those that must not count among the ones that are kept
        self._highest: int | None = None  # the highest step in the directory, once a save has listed it

    def save(self, state: Any, step: int, *, background: bool = False) -> BackgroundSave | None:
        """As `save_sharded`, to `checkpoint-<step>`. Older ones are deleted only once it is complete."""
        place = begin_checkpoint(self._directory, step)
        self._damaged.discard(place.name)
        return save_directory(state, place, background, afterwards=partial(self._after_saving, step, place.name))

    def latest(self) -> str | None:
        """The last saved checkpoint of which every byte verifies, or None if none has been saved.

        It warns of each later one that is damaged, and raises CheckpointError if all are.
        """
        place = self._latest()
        if isinstance(place, Url):
            return url_within(self._given, place.name)
        return None if place is None else str(place)

    def load(self, into: Any = None, map_location: torch.device | str | None = None) -> Any:
        """As `load_sharded`, from the `latest` checkpoint. With none, it returns None and leaves `into` alone."""
        place = self._latest()
        return None if place is None else load_sharded(place, into, map_location)  # type: ignore[arg-type]

    def _latest(self) -> Place | None:
        context = world_context()
        finish_earlier_save(context)
        with context.shared_errors():
            _refuse_a_checkpoint(self._directory)
            entries = sorted(self._entries(), key=lambda entry: entry.is_abandoned)
        skipped: list[CheckpointError] = []
        for name in context.all_gather_json([entry.name for entry in entries])[0]:
            place = self._directory / name
            with context.shared_errors():
                is_leftover = is_unfinished(place)
            if context.all_gather_json(is_leftover)[0]:
                continue
            try:
                verify_checkpoint(place, context)
            except CheckpointError as error:
                self._damaged.add(name)
                skipped.append(error)
                warnings.warn(f"skipping {place}: {error}", stacklevel=3)
            else:
                return place
        if skipped:
            raise CheckpointError(f"no checkpoint in {self._directory} verifies. The last saved: {skipped[0]}")
        return None

    def _entries(self) -> list[_Entry]:
        """From the highest step."""
        try:
            names = {place.name for place in self._directory.iterdir()}
        except FileNotFoundError:
            return []
        matches = filter(None, (re.fullmatch(r"checkpoint-([0-9]+)", name) for name in names))
        return sorted((_Entry(int(each[1]), each[0], each[0] + _ABANDONED in names) for each in matches), reverse=True)

    def _after_saving(self, step: int, name: str) -> None:
        (self._directory / (name + _ABANDONED)).unlink(missing_ok=True)
        if is_link(replaced := self._directory / _set_aside(name)):
            delete_checkpoint(replaced)
        if self._keep is None and self._highest is not None and step > self._highest:
            self._highest = step  # there is nothing to mark or delete, and listing would take longer at each save
            return
        entries = [entry for entry in self._entries() if entry.name != name]
        self._highest = max([step, *(entry.step for entry in entries if not entry.is_abandoned)])
        for entry in reversed(entries):  # the highest last, so that a kill leaves it or the new one as the latest
            if entry.step >= step and not entry.is_abandoned:
                touch(self._directory / (entry.name + _ABANDONED))
        self._delete_old([entry for entry in entries if entry.step < step])

    def _delete_old(self, earlier: list[_Entry]) -> None:
        """Deletes what is past the last few, and what killed saves have left. What is not known to be ours stays."""
        room = float("inf") if self._keep is None else self._keep - 1
        for entry in earlier:
            place = self._directory / entry.name
            if is_complete(place):
                if room > 0 and entry.name not in self._damaged:
                    room -= not entry.is_abandoned
                    continue
            elif not is_unfinished(place):
                continue
            delete_checkpoint(place)
            if entry.is_abandoned:
                (self._directory / (entry.name + _ABANDONED)).unlink(missing_ok=True)


def begin_checkpoint(directory: Place, step: int) -> Place:
    """Returns the directory of a step, in which files may now be written. Every rank calls this."""
    context = world_context()
    context.require_same("the step", repr(step))
    if type(step) is not int or step < 0:
        raise ValueError(f"step must be a whole number of at least 0, not {step!r}")
    finish_earlier_save(context)
    place = directory / f"checkpoint-{step}"
    with context.shared_errors():
        if context.rank == 0:
            _refuse_a_checkpoint(directory)
            if is_link(place):  # whose target belongs to another run. It must load until the new one does.
                os.replace(str(place), str(directory / _set_aside(place.name)))
            mark_unfinished(place)
    return place


def _set_aside(name: str) -> str:
    """Another name of the same step, which comes second."""
    return name.replace("-", "-0")


def _refuse_a_checkpoint(directory: Place) -> None:
    if is_complete(directory) or is_dcp(directory):
        raise ValueError(f"{directory} is itself a checkpoint: give the folder that holds it, or use load_sharded")
