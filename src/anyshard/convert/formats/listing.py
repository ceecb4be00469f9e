"""Lists the tensors of a model that another tool wrote, whether or not anyshard can run it."""

from contextlib import ExitStack
from typing import NamedTuple

from anyshard.convert.formats.folder import ModelFolder
from anyshard.convert.formats.foreign.matrix import ForeignMatrix
from anyshard.convert.formats.foreign.method import bytes_of
from anyshard.convert.formats.gguf.gguf_model import GgufModel
from anyshard.convert.formats.sources.foreign_folder import ForeignFolderSource
from anyshard.layout import Shape
from anyshard.store.file_header import dtype_name


class Listed(NamedTuple):
    kind: str
    shape: Shape
    nbytes: int


def foreign_tensors(folder: ModelFolder) -> dict[str, Listed] | None:
    """It gives None for a folder of plain tensors, and for one whose method anyshard cannot read."""
    if isinstance(folder, GgufModel):
        return {name: Listed(each.type.name, each.shape, each.nbytes) for name, each in folder.header.tensors.items()}
    if not ForeignFolderSource.recognizes(folder):
        return None
    try:
        source = ForeignFolderSource(folder)
    except ValueError:
        return None
    with ExitStack() as open_files:
        stored = source.stored_tensors(open_files)
    return {
        name: Listed(_describe(each), each.shape, each.nbytes)
        if isinstance(each, ForeignMatrix)
        else Listed(dtype_name(each.dtype), tuple(each.shape), bytes_of(each))
        for name, each in sorted(stored.items())
    }


def _describe(matrix: ForeignMatrix) -> str:
    return matrix.kind if matrix.column_order is None else f"{matrix.kind} in act-order"
