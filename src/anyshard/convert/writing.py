"""Writes a quantized model's files, a slab at a time."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from itertools import accumulate
from math import gcd, prod
from pathlib import Path
from statistics import mode
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor

from anyshard._buffers import SLAB_BYTES, bytes_of
from anyshard._progress import Checklist, Progress
from anyshard.checkpoint.structure import flat_structure
from anyshard.convert.formats.reader import slabs
from anyshard.convert.formats.sources.quantized_folder import write_index
from anyshard.convert.opened_model import Opened
from anyshard.convert.text_metadata import tokenizer_json
from anyshard.layout import Shape
from anyshard.quant import PackedWeight, stored_scales_dtype, stored_scales_shape
from anyshard.spec.quant_format import PANEL, QuantFormat
from anyshard.spec.widths import DEFAULT_BITS, Widths
from anyshard.store.converted import SPEC_FILE, TOKENIZER_FILE, SpecFile
from anyshard.store.file_header import encode_header
from anyshard.store.integrity import Checksums

_FILE_BYTES = 2 * 10**9
_ALIGNMENT = 64  # so that no vector of mapped weights straddles two cache lines

# Gives the calibrated weight of a matrix, or of one of its experts, if there is one.
Calibrated = Callable[[str, int | None], PackedWeight | None]


class _Planned(NamedTuple):
    """Some tensors, and the pieces of their values, which come in order for each."""

    tensors: dict[str, tuple[torch.dtype, Shape]]
    pieces: Iterator[tuple[str, Tensor]]

    @property
    def sizes(self) -> dict[str, int]:
        return {name: dtype.itemsize * prod(shape) for name, (dtype, shape) in self.tensors.items()}


class FolderWriter:
    def __init__(self, opened: Opened, progress: Progress, calibrated: Calibrated = lambda name, expert: None) -> None:
        self._opened, self._progress, self._calibrated = opened, progress, calibrated

    def _plan(self) -> list[_Planned]:
        model, weights, matrices, *_ = self._opened
        quantized = {model.get_parameter(matrix.parameter) for matrix in matrices.values()}
        tensors = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
        floats = [name for name, each in tensors if each not in quantized and name in weights.names]
        return [*map(self._floats, floats), *map(self._matrix, matrices)]

    @property
    def nbytes(self) -> int:
        return sum(sum(each.sizes.values()) for each in self._plan())

    def _floats(self, name: str) -> _Planned:
        weights = self._opened.weights
        shape, dtype, _ = weights.info(name)
        rows = max(1, SLAB_BYTES // (dtype.itemsize * max(1, prod(shape[1:]))))
        parts = ({0: slab} for slab in slabs([(0, shape[0])], rows)) if shape else [{}]
        return _Planned({name: (dtype, shape)}, ((name, weights.floats(name, wanted=each)) for each in parts))

    def _matrix(self, name: str) -> _Planned:
        matrix, recipe = self._opened.matrices[name], self._opened.recipes[name]
        sized = recipe.format.sized(matrix.outputs, matrix.inputs)
        tensors = {
            "codes": (torch.int32, sized.codes_shape),
            "scales": (stored_scales_dtype(sized), stored_scales_shape(sized)),
        }
        if sized.rotated:
            tensors["column_scales"] = torch.bfloat16, sized.column_scales_shape
        if sized.permuted:
            tensors["column_order"] = torch.int32, (sized.k,)
        named = {f"{name}.{key}": (dtype, matrix.stack_shape + shape) for key, (dtype, shape) in tensors.items()}
        return _Planned(named, self._matrix_pieces(name, sized))

    def _matrix_pieces(self, name: str, sized: QuantFormat) -> Iterator[tuple[str, Tensor]]:
        matrix, recipe = self._opened.matrices[name], self._opened.recipes[name]
        rows = PANEL * max(1, 4 * SLAB_BYTES // max(1, sized.sized(PANEL, sized.k).nbytes))
        for expert in matrix.expert_indices:
            calibrated = self._calibrated(name, expert)
            for index, slab in enumerate([[]] if calibrated else slabs([(0, sized.n)], rows)):
                packed = calibrated or self._opened.weights.packed(matrix, recipe, (slab, range(sized.k)), expert)
                for key, values in packed.named_tensors.items():
                    if index == 0 or key in ("codes", "scales"):
                        yield f"{name}.{key}", values

    def write_weights(self, create: Callable[[str], int]) -> dict[str, int]:
        """`create` opens a new file of a given name. Returns the descriptors by name, for the caller to close."""
        plan = self._plan()
        costs = {str(index): sum(each.sizes.values()) for index, each in enumerate(plan)}
        checklist, by_file, filled = Checklist(self._progress, "converting", costs), list[dict[str, _Planned]](), 0
        for (key, cost), each in zip(costs.items(), plan):
            if not by_file or filled + cost > _FILE_BYTES:
                by_file.append({})
                filled = 0
            by_file[-1][key], filled = each, filled + cost
        descriptors: dict[str, int] = {}
        for planned in by_file:
            name = f"quantized-{len(descriptors):05d}.safetensors"
            _write_file(descriptors.setdefault(name, create(name)), planned, checklist)
        return descriptors

    def write_folder(self, path: Path, widths: Widths, tokenizer: Any, spec_file: SpecFile | None) -> None:
        """`tokenizer` is transformers', or None. A model that is not native has no spec file."""
        with ExitStack() as files:
            names = list(self.write_weights(lambda name: files.enter_context(open(path / name, "xb")).fileno()))
        model: Any = self._opened.skeleton
        model.config.save_pretrained(path)
        model.generation_config.to_json_file(path / "generation_config.json")
        if tokenizer is not None:
            tokenizer.save_pretrained(path)
        if spec_file:
            (path / SPEC_FILE).write_bytes(msgspec.json.encode(spec_file))
        if spec_file and (text := tokenizer_json(tokenizer)):
            (path / TOKENIZER_FILE).write_text(text, encoding="utf-8")
        formats = self._opened.formats
        bits = widths.bits or mode([each.bits for each in formats.values()] or [DEFAULT_BITS])
        of_that_width = [each for each in formats.values() if each.bits == bits]
        usual = self._opened.stored_format or mode(of_that_width or [widths.format_at(bits)])
        write_index(path, usual, formats, names)


def _write_file(descriptor: int, planned: Mapping[str, _Planned], checklist: Checklist) -> None:
    """A checkpoint file. A matrix's codes and scales come together, so each piece is written where it belongs."""
    tensors = {name: form for each in planned.values() for name, form in each.tensors.items()}
    sizes = {name: size for each in planned.values() for name, size in each.sizes.items()}
    names = sorted(tensors, key=lambda name: -gcd(sizes[name], _ALIGNMENT))
    header = encode_header([(name, *tensors[name]) for name in names], flat_structure(tensors), _ALIGNMENT)
    *starts, end = accumulate((sizes[name] for name in names), initial=len(header))
    offsets, checksums = dict(zip(names, starts)), {name: Checksums() for name in names}
    with open(descriptor, "wb", closefd=False) as file:
        file.write(header)
        for key, each in planned.items():
            for name, piece in each.pieces:
                file.seek(offsets[name])
                for data in bytes_of(piece):
                    offsets[name] += file.write(data)
                    checksums[name].update(data)
            checklist.tick(key)
        file.seek(end)
        for name in names:
            checksums[name].end_chunk()
            file.write(checksums[name].digests)
