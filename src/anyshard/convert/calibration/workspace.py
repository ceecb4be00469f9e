"""Keeps a calibration's work on disk as it goes, so that a run that is stopped can be resumed."""

import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

import xxhash

from anyshard.checkpoint import CheckpointError, load, save
from anyshard.quant import PackedWeight, QuantFormat

_VERSION = 1


class Workspace:
    """A folder of files that each appear whole or not at all."""

    def __init__(self, path: Path, job: dict[str, Any]) -> None:
        """`job` describes the work. Raises if the folder holds the work of another."""
        self._path, self._job = path, {"the version of its files": _VERSION} | job
        earlier = self.load("job")
        if earlier is None:
            self.remove()  # nothing says whose work any other files are
        elif differing := [name for name in self._job if earlier.get(name) != self._job[name]]:
            raise FileExistsError(
                f"{path.parent} holds an unfinished calibration that differs in {differing[0]}: "
                "run its command again, or delete the folder"
            )

    def load(self, name: str) -> Any:
        """What was saved under this name, or None. Work whose file is damaged is simply done again."""
        try:
            return load(self._file(name))
        except FileNotFoundError:
            return None
        except CheckpointError:
            if name == "job":  # without which nothing says whose work the rest is
                raise
            return None

    def save(self, name: str, value: Any) -> None:
        if not self._file("job").exists():
            self._path.mkdir(exist_ok=True)
            save(self._job, self._file("job"))
        save(value, self._file(name))

    def load_weight(self, matrix: str, expert: int | None) -> PackedWeight | None:
        stored = self.load(_weight_name(matrix, expert))
        return stored and PackedWeight(QuantFormat(**stored["format"]), *stored["tensors"])

    def save_weight(self, matrix: str, expert: int | None, weight: PackedWeight) -> None:
        self.save(_weight_name(matrix, expert), {"format": asdict(weight.format), "tensors": weight.tensors})

    def remove(self) -> None:
        shutil.rmtree(self._path, ignore_errors=True)

    def _file(self, name: str) -> Path:
        return self._path / f"{name}.safetensors"


def _weight_name(matrix: str, expert: int | None) -> str:
    return xxhash.xxh3_128_hexdigest(f"{matrix} {expert}".encode())  # a module's name may not suit a file
