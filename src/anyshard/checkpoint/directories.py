"""Sharded checkpoints: a file from each rank, under new names, and a manifest that is replaced last."""

import os
import re
import secrets
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyshard._buffers import allocate, check_storage, copyable
from anyshard.checkpoint.assignment import assign, part_of
from anyshard.checkpoint.atomic import TEMPORARY_NAMES, replacing, touch
from anyshard.checkpoint.background import BackgroundSave, Context, finish_earlier_save
from anyshard.checkpoint.dcp import INDEX_NAME, DcpDirectory, is_dcp
from anyshard.checkpoint.manifest import NAME, SHARD_NAMES, Manifest
from anyshard.checkpoint.paths import Place, is_link, place_of
from anyshard.checkpoint.pieces import DirectoryReader
from anyshard.checkpoint.rebuilding import Loader
from anyshard.checkpoint.staging import locked
from anyshard.checkpoint.structure import Encoder, flat_structure
from anyshard.checkpoint.writer import Writer
from anyshard.distributed import MeshContext, world_context
from anyshard.store.file_header import CheckpointError, dtype_name

_OWN_NAMES = re.compile(f"{SHARD_NAMES}|{TEMPORARY_NAMES}")
# An empty file that tells what a kill has left from a checkpoint that has lost its manifest.
_UNFINISHED = "anyshard.unfinished"


class _Contents(NamedTuple):
    """What one save writes."""

    manifest: Manifest  # which has no digests yet
    own_pieces: dict[str, Tensor]


def save_sharded(state: Any, directory: str | os.PathLike[str], *, background: bool = False) -> BackgroundSave | None:
    """Every rank calls this with the same structure, and writes its part to a directory or a URL that all can see.

    What several ranks hold is written once, unless their copies differ.
    Until the save ends, the directory's old checkpoint stays whole.
    With `background`, it returns once it has copied this rank's part, with an object whose `result()` waits.
    """
    return save_directory(state, directory, background)


def save_directory(
    state: Any,
    directory: str | os.PathLike[str] | Place,
    background: bool,
    afterwards: Callable[[], None] | None = None,
) -> BackgroundSave | None:
    """The first rank calls `afterwards` once the checkpoint is complete."""
    context = world_context()
    finish_earlier_save(context)
    with context.shared_errors():
        place, encoded = place_of(directory), Encoder(state)
    described = {name: f"{dtype_name(x.dtype)} {tuple(x.shape)}" for name, x in encoded.tensors.items()}
    context.require_same_entries("the state", described)
    parts = {name: part_of(tensor) for name, tensor in encoded.tensors.items()}
    tokens, in_background = zip(*context.all_gather_json([secrets.token_hex(8), background]))
    MeshContext.check_same("whether to save in the background", list(in_background))
    files = [f"anyshard-{tokens[0]}-{rank}.safetensors" for rank in range(context.size)]
    manifest = assign(encoded, parts, files, context)
    own_pieces = {name: parts[name].values for name in manifest.pieces_in(files[context.rank])}
    if background:
        with context.shared_errors():
            own_pieces = _copies_of(own_pieces)
    write = partial(_write, _Contents(manifest, own_pieces), place, afterwards)
    return BackgroundSave(write) if background else write(context)


def _copies_of(pieces: dict[str, Tensor]) -> dict[str, Tensor]:
    """They lie in one buffer on the CPU, which can have huge pages, and goes back to the system as a whole."""
    widest_first = sorted(pieces.items(), key=lambda item: -item[1].element_size())  # so that each is aligned
    sizes = [piece.nbytes for _, piece in widest_first]
    copies = {}
    for (name, piece), place in zip(widest_first, allocate((sum(sizes),), torch.uint8).split(sizes)):
        check_storage(piece)
        copies[name] = place.view(piece.dtype).view(piece.shape)
        values = piece.detach().resolve_conj().resolve_neg()
        copyable(copies[name]).copy_(copyable(values))
    return copies


def _write(contents: _Contents, directory: Place, afterwards: Callable[[], None] | None, context: Context) -> None:
    manifest, own_pieces = contents
    files = manifest.files_by_rank
    with ExitStack() as cleanup:
        with context.shared_errors():
            if context.rank == 0:
                find_leftovers = _prepare_directory(directory, files, cleanup)

        with context.shared_errors():
            own_digest = _write_shard(directory / files[context.rank], own_pieces) if own_pieces else None
        digests = {file: digest for file, digest in zip(files, context.all_gather_json(own_digest)) if digest}

        outdated = []
        with context.shared_errors():
            if context.rank == 0:
                _publish(replace(manifest, digests=digests), directory)
                outdated = find_leftovers()

        # Freeing the old files' disk space is a good part of a save's time, so the ranks share that too.
        outdated = context.all_gather_json(outdated)[0]
        with context.shared_errors():
            _delete(directory, outdated[context.rank :: context.size])
        with context.shared_errors():  # no rank goes on before the lock is free
            cleanup.close()
            if afterwards and context.rank == 0:
                afterwards()


def _prepare_directory(directory: Place, new_files: list[str], cleanup: ExitStack) -> Callable[[], list[str]]:
    """Creates and locks the directory, deletes its leftovers, and returns a function that finds them again.

    When `cleanup` closes, it deletes the leftovers once more and unlocks. After a failed save they are the new files.
    """
    directory.mkdir(parents=True, exist_ok=True)
    has_lock = cleanup.enter_context(locked(directory))
    mark_unfinished(directory)
    cleanup.callback(_remove_needless_mark, directory)
    old_files = _listed_shards(directory) or set()
    find_leftovers = partial(_leftovers, directory, {*new_files, *old_files}, has_lock)
    _delete(directory, find_leftovers())
    cleanup.callback(lambda: _delete(directory, find_leftovers()))
    return find_leftovers


def mark_unfinished(directory: Place) -> None:
    """Creates a directory, and says that it holds no checkpoint yet, unless it does."""
    directory.mkdir(parents=True, exist_ok=True)
    names = [place.name for place in directory.iterdir()] if directory.is_dir() else []
    # Shards with no manifest and no mark are a damaged checkpoint, and stay one.
    if not any(name in (NAME, _UNFINISHED) or _OWN_NAMES.fullmatch(name) for name in names):
        touch(directory / _UNFINISHED)


def _remove_needless_mark(directory: Place) -> None:
    names = [place.name for place in directory.iterdir()]
    if _UNFINISHED in names and (NAME in names or len(names) == 1):
        _delete(directory, [_UNFINISHED])


def is_complete(directory: Place) -> bool:
    return (directory / NAME).is_file()


def is_unfinished(directory: Place) -> bool:
    """Whether a directory is empty, or holds only what a save or a deletion left when it was killed."""
    names = {place.name for place in directory.iterdir()} if directory.is_dir() else None
    return names is not None and (not names or (_UNFINISHED in names and not names & {NAME, INDEX_NAME}))


def _write_shard(path: Place, pieces: dict[str, Tensor]) -> str:
    """Writes one rank's file, and returns its digest."""
    writer = Writer(flat_structure(pieces), pieces)
    with replacing(path) as file:
        return writer.write(file, (pieces[name] for name in writer.names))


def _publish(manifest: Manifest, directory: Place) -> None:
    """Makes the new files the directory's checkpoint, by replacing its manifest."""
    unseen = [file for file in manifest.digests if not (directory / file).is_file()]
    if unseen:
        raise FileNotFoundError(f"rank 0 cannot see {unseen[0]} in {directory}: all ranks need one shared directory")
    if is_link(directory / NAME):  # as `cp -rs` makes: writing would replace the other checkpoint's
        (directory / NAME).unlink(missing_ok=True)
    manifest.write(directory)


def _listed_shards(directory: Place) -> set[str] | None:
    """Returns the files that the directory's manifest lists, or None if the manifest is damaged."""
    try:
        return set(Manifest.read(directory).digests)
    except FileNotFoundError:
        return set()
    except CheckpointError:
        return None


def _leftovers(directory: Place, known: set[str], has_lock: bool) -> list[str]:
    """Returns the files that the manifest does not list, among the `known` ones of this save and the one it replaces.

    Files of other saves count too, unless a running job or a damaged manifest may need them.
    """
    listed = _listed_shards(directory)
    present = {place.name for place in directory.iterdir()}
    if has_lock and listed is not None:
        candidates = {name for name in present if _OWN_NAMES.fullmatch(name)}
    else:
        candidates = present & known
    return sorted(candidates - (listed or set()))


def _delete(directory: Place, names: list[str]) -> None:
    for name in names:
        (directory / name).unlink(missing_ok=True)


def delete_checkpoint(directory: Place) -> None:
    """Deletes its files, and the directory if it has no others. Of a link, it deletes the link."""
    if is_link(directory):
        directory.unlink(missing_ok=True)
        return
    with locked(directory):
        touch(directory / _UNFINISHED)
        names = {place.name for place in directory.iterdir()} - {NAME, _UNFINISHED}
        shards = list(filter(_OWN_NAMES.fullmatch, names))
        _delete(directory, [NAME, *shards])
        if len(shards) == len(names):  # or else the mark says that the others are no damaged checkpoint
            _delete(directory, [_UNFINISHED])
    with suppress(OSError):
        directory.rmdir()


def verify_checkpoint(directory: Place, context: Context) -> None:
    """The ranks share the reading of every byte, and all raise if one is wrong."""
    with context.shared_errors(), ExitStack() as stack:
        if not is_complete(directory) and not is_dcp(directory):
            raise CheckpointError(f"{directory} has no {NAME}")
        stack.enter_context(locked(directory, shared=True))
        own = slice(context.rank, None, context.size)
        if is_dcp(directory):
            DcpDirectory(directory, wanted_keys=()).verify(own)
        else:
            manifest = Manifest.read(directory)
            for file in list(manifest.digests)[own]:
                with manifest.open(directory, file) as reader:
                    sum(reader.verify())


def load_sharded(
    directory: str | os.PathLike[str],
    into: Any = None,
    map_location: torch.device | str | None = None,
    *,
    keys: Collection[Any] | None = None,
) -> Any:
    """Loads on any ranks, mesh and split. Each rank reads the parts that its tensors in `into` hold.

    Tensors that `into` does not give come back whole and plain. In a process group, every rank calls this.
    Of a saved dict, `keys` picks some entries. It also reads what torch.distributed.checkpoint has saved.
    """
    context = world_context()
    finish_earlier_save(context)
    with ExitStack() as cleanup:
        with context.shared_errors():
            place = place_of(directory, to_read=True)
            cleanup.enter_context(locked(place, shared=True))
            saved = DcpDirectory(place, keys) if is_dcp(place) else DirectoryReader(place, keys, context, cleanup)
            loader = Loader(
                str(place), saved.structure, saved.tensors, into, map_location, records_ties=saved.records_ties
            )
        context.require_same(f"the checkpoint in {place.name}", saved.digests)
        with context.shared_errors():
            for name in saved.tensors:
                loader.read(name, saved.read)
    with context.shared_errors():
        return loader.result()
