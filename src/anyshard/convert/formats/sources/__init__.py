"""One file for each source of weights. One that reads folders sets `SOURCE` to its class: see `protocol.py`."""

from anyshard.convert.formats.folder import ModelFolder
from anyshard.convert.formats.sources.safetensors import SafetensorsSource
from anyshard.convert.formats.sources.weight_source import FolderSource, WeightInfo, WeightSource
from anyshard.models.discovery import collect

__all__ = ["FolderSource", "SafetensorsSource", "WeightInfo", "WeightSource", "find_source"]


def find_source(folder: ModelFolder) -> FolderSource:
    """The source that recognizes the folder. If none does, it is taken to hold transformers' safetensors files."""
    claimants = [source for source in collect(__name__, "SOURCE") if source.recognizes(folder)]
    if len(claimants) > 1:
        raise ValueError(f"{folder.name} holds weights for both {claimants[0].__name__} and {claimants[1].__name__}")
    return claimants[0](folder) if claimants else SafetensorsSource(folder)
