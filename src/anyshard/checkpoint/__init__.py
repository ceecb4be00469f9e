"""Checkpoints: one format for files, streams and the shards of a directory. See docs/checkpoint-format.md."""

from anyshard.checkpoint.directories import load_sharded, save_sharded
from anyshard.checkpoint.files import load, save
from anyshard.checkpoint.series import Checkpoints
from anyshard.store.file_header import CheckpointError

__all__ = ["CheckpointError", "Checkpoints", "load", "load_sharded", "save", "save_sharded"]
