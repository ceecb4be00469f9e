"""Checkpoints: one format for files, streams and the shards of a directory. See docs/checkpoint-format.md."""

from anyshard.checkpoint.directories import load_sharded, save_sharded
from anyshard.checkpoint.files import load, save
from anyshard.checkpoint.header import CheckpointError

__all__ = ["CheckpointError", "load", "load_sharded", "save", "save_sharded"]
