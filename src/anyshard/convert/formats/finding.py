"""Says what a model's name stands for: a folder, a repository on the hub, or a GGUF file in either."""

import os

from anyshard.checkpoint.paths import refuse_url_unless_local
from anyshard.convert.formats.folder import ModelFolder
from anyshard.convert.formats.gguf.gguf_model import GgufModel
from anyshard.store.gguf_names import is_gguf_file


def find_model(
    name_or_path: str | os.PathLike[str], revision: str | None = None, adapter: str | os.PathLike[str] | None = None
) -> ModelFolder:
    """A GGUF file is named by its path, or as `repository:Q4_K_M`. Nothing is read or downloaded yet."""
    folder = _find_base_model(name_or_path, revision)
    folder.adapter = None if adapter is None else ModelFolder(adapter)
    return folder


def _find_base_model(name_or_path: str | os.PathLike[str], revision: str | None) -> ModelFolder:
    name = os.path.expanduser(os.fspath(name_or_path))
    refuse_url_unless_local(name)
    if is_gguf_file(name):
        if revision is not None:
            raise ValueError(f"{name} is a file, and only a model on the hub has a revision")
        return GgufModel(name, ModelFolder(os.path.dirname(name) or os.curdir), None)
    if os.path.exists(name):
        return ModelFolder(name, revision)
    place, colon, wanted = name.rpartition(":")
    if colon:
        return GgufModel(name, ModelFolder(place, revision), wanted)
    if name.endswith(".gguf"):
        raise FileNotFoundError(f"{name} does not exist. A file on the hub is named as repository:Q4_K_M")
    return ModelFolder(name, revision)
