"""Checks that all ranks were given the same model. If not, they would add up parts of different ones."""

from collections.abc import Callable, Sequence
from functools import partial

from transformers import PreTrainedModel

from anyshard._buffers import fingerprint
from anyshard.convert.formats.reader import WeightReader
from anyshard.convert.formats.sources import FolderSource
from anyshard.distributed import MeshContext
from anyshard.models.matrices import Matrix
from anyshard.spec.widths import Widths


def require_same_request(
    context: MeshContext, model: PreTrainedModel, widths: Widths, source: FolderSource, shares: Sequence[float]
) -> None:
    quant_format = source.quant_format() or (widths if widths.quantizes else None)
    arguments = {"the format": repr(quant_format), "the shares": shares, "the dtype": str(model.dtype)}
    config = {name: repr(value) for name, value in model.config.to_diff_dict().items()}
    config.pop("transformers_version", None)
    context.require_same_entries("the model", arguments | config)


def require_same_weights(
    context: MeshContext, model: PreTrainedModel, weights: WeightReader, source: FolderSource
) -> None:
    """Compares every stored byte that the model uses, unless all ranks are known to read the same ones."""
    context.require_same("the checksum of the adapter", weights.adapter_digest)
    identity = source.identity()
    copies = context.all_gather_json(identity or f"of rank {context.rank}")
    if len(set(copies)) == 1:
        return
    # The ranks that read one copy share the work of hashing it.
    colleagues = [rank for rank, copy in enumerate(copies) if copy == copies[context.rank]]
    with context.shared_errors():
        hashers = sorted(_hashers(model, weights, source).items())
        own = {name: f"{hasher():016x}" for name, hasher in hashers[colleagues.index(context.rank) :: len(colleagues)]}
    digests: dict[str, str] = {}
    for rank, found in enumerate(context.all_gather_json(own)):
        if rank in colleagues:
            digests |= found
    context.require_same_entries(
        "the model's weights", {f"the checksum of {name}": digests[name] for name in sorted(digests)}
    )


def _hashers(model: PreTrainedModel, weights: WeightReader, source: FolderSource) -> dict[str, Callable[[], int]]:
    """A function that hashes each of the model's stored tensors."""
    names = [name for name, _ in (*model.named_parameters(), *model.named_buffers()) if name in weights.names]
    hashers: dict[str, Callable[[], int]] = {
        name: partial(weights.digest, name) for name in names if not weights.info(name).is_quantized
    }

    def hash_codes(name: str, matrix: Matrix) -> int:
        return fingerprint(weights.packed(matrix, weights.stored_recipe(matrix, source.format_of(name))).tensors)

    for name, matrix in source.quantized_matrices(model).items() if source.quant_format() else ():
        if weights.info(matrix.parameter).is_quantized:
            hashers[matrix.parameter] = partial(hash_codes, name, matrix)
    return hashers
