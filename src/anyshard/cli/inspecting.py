"""Lists and verifies the tensors of a checkpoint or of a model."""

from collections import Counter
from contextlib import ExitStack
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING

from anyshard._sizes import size_text
from anyshard.checkpoint.manifest import NAME, Manifest, ManifestEntry
from anyshard.checkpoint.readers import FileReader
from anyshard.checkpoint.staging import locked
from anyshard.cli import display
from anyshard.store.file_header import dtype_name
from anyshard.store.gguf_names import is_gguf_file

if TYPE_CHECKING:
    from anyshard.convert.formats.listing import Listed


def list_tensors(path: Path, verify: bool) -> None:
    if (listed := _foreign_tensors(path)) is not None:
        _list_foreign(listed)
        if verify:
            raise ValueError(f"{path} was written by another tool, and has no checksums to verify")
        return
    with ExitStack() as files:
        if (path / NAME).exists():
            with locked(path, shared=True):
                manifest = Manifest.read(path)
                readers = [files.enter_context(manifest.open(path, file)) for file in manifest.digests]
            tensors = manifest.tensors
        else:
            readers = [files.enter_context(FileReader(each)) for each in _files_of(path)]
            tensors = {
                name: ManifestEntry(x.dtype, x.shape, {}) for each in readers for name, x in each.header.entries.items()
            }
        _list(tensors)
        if verify:
            if _is_model_folder(path):
                _verify_model(path)
            _verify(readers)


def _is_model_folder(path: Path) -> bool:
    return (path / "config.json").exists() and not (path / NAME).exists()


def _foreign_tensors(path: Path) -> dict[str, "Listed"] | None:
    is_choice_of_gguf = ":" in str(path) and not path.exists()
    if not (_is_model_folder(path) or is_choice_of_gguf or is_gguf_file(path)):
        return None  # without the seconds that importing transformers takes
    from anyshard.convert.formats.listing import foreign_tensors
    from anyshard.convert.formats.opening import find_model

    return foreign_tensors(find_model(path))


def _list_foreign(tensors: dict[str, "Listed"]) -> None:
    out, by_type = display.console(), Counter[str]()
    rows = [(name, each.kind, str(each.shape), size_text(each.nbytes)) for name, each in tensors.items()]
    display.print_table(out, ("tensor", "type", "shape", "size"), rows, left=3)
    for each in tensors.values():
        by_type[each.kind] += each.nbytes
    shares = ", ".join(f"{size_text(nbytes)} of {kind}" for kind, nbytes in by_type.most_common())
    out.print(f"{len(tensors)} tensors, {size_text(by_type.total())}" + (f": {shares}" if shares else ""))


def _files_of(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if not (path / "config.json").exists():
        if (adapter := path / "adapter_model.safetensors").exists():
            return [adapter]
        raise FileNotFoundError(f"{path} is neither a sharded checkpoint nor a model: it has no {NAME} or config.json")
    from anyshard.convert.formats.folder import ModelFolder
    from anyshard.convert.formats.sources import SafetensorsSource, find_source

    folder = ModelFolder(path)
    source = SafetensorsSource(folder) if folder.quantization_config else find_source(folder)
    if not isinstance(source, SafetensorsSource):
        raise ValueError(f"the weights of {path} are not in safetensors files")
    return source.files()


def _verify_model(path: Path) -> None:
    """Checks that the files of a quantized folder belong together, and are all that its model needs."""
    from anyshard.convert.formats.folder import ModelFolder
    from anyshard.convert.formats.matching import match_weights
    from anyshard.convert.formats.opening import skeleton_of
    from anyshard.convert.formats.sources.quantized_folder import QuantizedFolderSource

    if QuantizedFolderSource.recognizes(folder := ModelFolder(path)):
        source = QuantizedFolderSource(folder)
        if changed := source.changed_settings():
            raise ValueError(f"{', '.join(changed)} of {path} changed after it was quantized")
        with ExitStack() as files:
            source.open(model := skeleton_of(folder, None), files)
            match_weights(model, source, folder.name)


def _list(tensors: dict[str, ManifestEntry]) -> None:
    sizes = {name: prod(each.shape) * each.dtype.itemsize for name, each in tensors.items()}
    rows = [
        (name, dtype_name(t.dtype), str(t.shape), _layout(t), size_text(sizes[name])) for name, t in tensors.items()
    ]
    out = display.console()
    display.print_table(out, ("tensor", "dtype", "shape", "layout", "size"), rows, left=4)
    out.print(f"{len(tensors)} tensors, {size_text(sum(sizes.values()))}")


def _verify(readers: list[FileReader]) -> None:
    done, everything = 0, sum(reader.header.data_bytes for reader in readers)
    with display.progress_bar(display.console(stderr=True)) as progress:
        for reader in readers:
            if not reader.header.is_verified:
                raise ValueError(f"{reader.source} is a plain safetensors file, with no checksums to verify")
            for count in reader.verify():
                done += count
                progress("verifying", done, everything)
    display.console().print("every byte matches its checksum")


def _layout(entry: ManifestEntry) -> str:
    """Describes how a tensor was sharded, as in "dim 0: 3 + 2"."""
    sharded_dims = []
    for dim, size in enumerate(entry.shape):
        totals_by_start = {piece[dim].span.start: piece[dim].total for piece in entry.pieces.values()}
        sizes = [count for _, count in sorted(totals_by_start.items())]
        if any(each != size for each in sizes):
            sharded_dims.append(f"dim {dim}: {' + '.join(map(str, sizes))}")
    return ", ".join(sharded_dims) or "whole"
