"""The checkpoints of a long run: a sharded directory for each saved step, of which the last few are kept."""

import os
import re
import warnings
from functools import partial
from typing import Any

import torch

from anyshard.checkpoint.background import BackgroundSave, finish_earlier_save
from anyshard.checkpoint.dcp import is_dcp
from anyshard.checkpoint.directories import delete_checkpoint, load_sharded, save_directory, verify_checkpoint
from anyshard.checkpoint.header import CheckpointError
from anyshard.checkpoint.manifest import NAME
from anyshard.checkpoint.paths import Place, Url, place_of, url_within
from anyshard.comm import world_context


class Checkpoints:
    """Keeps the last `keep` checkpoints in a directory or at a URL, or all with None. Every rank makes every call."""

    def __init__(self, directory: str | os.PathLike[str], keep: int | None = 3) -> None:
        if keep is not None and (type(keep) is not int or keep < 1):
            raise ValueError(f"keep must be None or a whole number of at least 1, not {keep!r}")
        self._given, self._directory, self._keep = os.fspath(directory), place_of(directory), keep
        self._damaged: set[int] = set()  # steps that must not count among those that are kept

    def save(self, state: Any, step: int, *, background: bool = False) -> BackgroundSave | None:
        """As `save_sharded`, to `checkpoint-<step>`. Older ones are deleted only once it is complete."""
        world_context().require_same("the step", repr(step))
        if type(step) is not int or step < 0:
            raise ValueError(f"step must be a whole number of at least 0, not {step!r}")
        self._damaged.discard(step)
        return save_directory(state, self._place_of(step), background, afterwards=partial(self._delete_before, step))

    def latest(self) -> str | None:
        """The newest checkpoint of which every byte verifies, or None if none has been saved.

        It warns of each newer one that is damaged, and raises CheckpointError if all are.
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
            own_steps = [step for step in self._steps() if self._is_complete(step) or is_dcp(self._place_of(step))]
        steps = context.all_gather_json(own_steps)[0]
        for step in steps:
            try:
                verify_checkpoint(self._place_of(step), context)
            except CheckpointError as error:
                self._damaged.add(step)
                if step == steps[-1]:
                    raise CheckpointError(f"no checkpoint in {self._directory} verifies. The oldest: {error}") from None
                warnings.warn(f"skipping {self._place_of(step)}: {error}", stacklevel=3)
            else:
                return self._place_of(step)
        return None

    def _place_of(self, step: int) -> Place:
        return self._directory / f"checkpoint-{step}"

    def _is_complete(self, step: int) -> bool:
        return (self._place_of(step) / NAME).is_file()

    def _steps(self) -> list[int]:
        """From the newest."""
        try:
            names = [place.name for place in self._directory.iterdir()]
        except FileNotFoundError:
            return []
        matches = [re.fullmatch(r"checkpoint-(0|[1-9][0-9]*)", name) for name in names]
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def _delete_before(self, newest: int) -> None:
        """Deletes all but the last few, and what killed saves have left. DCP's files stay."""
        steps = [step for step in self._steps() if step <= newest and self._place_of(step).is_dir()]
        kept = [step for step in steps if self._is_complete(step) and step not in self._damaged][: self._keep]
        for step in steps:
            if step not in kept:
                delete_checkpoint(self._place_of(step))
