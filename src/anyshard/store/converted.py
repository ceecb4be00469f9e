"""A converted model: its spec, its tokenizer and its packed weights. docs/checkpoint-format.md describes the folder."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec
import xxhash

from anyshard.spec.components import Data
from anyshard.spec.model_spec import SPEC_VERSION, ModelSpec, TextMetadata
from anyshard.spec.quant_format import QuantFormat
from anyshard.spec.widths import Widths
from anyshard.store.file_header import CheckpointError
from anyshard.store.mapped import WeightFile
from anyshard.store.model_files import QUANTIZED_INDEX, QUANTIZED_VERSION, ModelFiles

SPEC_FILE, TOKENIZER_FILE = "anyshard-spec.json", "anyshard-tokenizer.json"
# A file of such a name may change what transformers makes of a folder.
_SETTINGS = re.compile(r"[^/]*(config|token|template|vocab|merges|tekken)[^/]*\.(json|txt)|.*\.(jinja|model)")


class SpecFile(Data, frozen=True, kw_only=True):
    """The content of `SPEC_FILE`."""

    version: int
    text: TextMetadata
    model: ModelSpec


class Converted(NamedTuple):
    spec_file: SpecFile
    tokenizer_json: str | None
    files: list[WeightFile]

    @property
    def text(self) -> TextMetadata:
        return self.spec_file.text

    @property
    def digest(self) -> str:
        """The same for two models only if they compute the same."""
        return xxhash.xxh3_128_hexdigest(
            msgspec.json.encode([self.spec_file.model, [each.digest for each in self.files]])
        )


class _Index(msgspec.Struct):
    """What is needed here of a quantized folder's index."""

    version: int
    bits: int
    group_size: int | None
    files: list[str]
    digests: dict[str, str]
    zero_point: bool = False
    scheme: str | None = None


def open_converted(find: Callable[[str], Path | None], widths: Widths | None = None) -> Converted | None:
    """Opens the folder whose files `find` gives, and checks all but the weights' bytes.

    It gives None unless the folder has a spec that holds as it stands, for these widths. Conversion then takes the
    folder as a source like any other, and names what is wrong with it.
    """
    try:
        index = msgspec.json.decode(_read(find, QUANTIZED_INDEX), type=_Index)
        if index.version > QUANTIZED_VERSION or SPEC_FILE not in index.digests:
            return None
        stored = QuantFormat.as_listed(index.bits, index.group_size, index.zero_point, index.scheme)
        if (widths and (widths.layer_bits or not widths.accepts(stored))) or any(
            Path(name).is_absolute() or ".." in name for name in index.digests
        ):
            return None
        settings = {name: _read(find, name) for name in index.digests if name not in index.files}
        spec_file = msgspec.json.decode(settings[SPEC_FILE], type=SpecFile)
        files = [
            WeightFile(str(path := _path(find, name)), os.open(path, os.O_RDONLY))
            for name in index.files
            if name in index.digests
        ]
    except (FileNotFoundError, KeyError, ValueError, CheckpointError, msgspec.DecodeError):
        return None
    digests = {name: xxhash.xxh3_64_hexdigest(data) for name, data in settings.items()}
    digests |= {name: file.digest for name, file in zip(index.files, files)}
    if spec_file.version != SPEC_VERSION or digests != index.digests:
        return None
    return Converted(spec_file, settings[TOKENIZER_FILE].decode() if TOKENIZER_FILE in settings else None, files)


def _path(find: Callable[[str], Path | None], name: str) -> Path:
    if (path := find(name)) is None:
        raise FileNotFoundError(name)
    return path


def _read(find: Callable[[str], Path | None], name: str) -> bytes:
    return _path(find, name).read_bytes()


def open_quantized_folder(folder: ModelFiles, widths: Widths) -> Converted | None:
    """A folder from `anyshard quantize`, unless a setting such as a chat template has been added to it since."""
    found: set[str] = set()

    def find(name: str) -> Path | None:
        found.add(name)
        return folder.find(name)

    converted = open_converted(find, widths)
    if converted and any(_SETTINGS.fullmatch(name) and name not in found for name in folder.list_files()):
        return None
    return converted
