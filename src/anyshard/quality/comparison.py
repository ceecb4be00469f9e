"""Runs a model, and a float one to compare it with, on a text. The float one is never in memory as a whole."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor

from anyshard._progress import Progress
from anyshard.convert.calibration.recipes import stored_bytes
from anyshard.convert.calibration.streaming import StreamedModel
from anyshard.convert.formats.folder import ModelFolder
from anyshard.convert.formats.matching import match_weights
from anyshard.convert.formats.opening import skeleton_of
from anyshard.convert.formats.sources import find_source
from anyshard.hf.pretrained import load_model
from anyshard.models.language_model import context_length, require_causal, vocabulary_size
from anyshard.quality.evaluation import Scores, default_texts, windows
from anyshard.spec.widths import Widths, describe_widths


class Report(NamedTuple):
    name: str
    weights: str  # as in "4 to 6 bits"
    nbytes: int  # of the weights, as they are stored
    scores: Scores


class _Contender(NamedTuple):
    logits: Callable[[Tensor], Tensor]  # of a batch of ids
    report: Report


def compare(
    folder: ModelFolder,
    widths: Widths,
    reference: ModelFolder | None,
    text: str | None,
    tokens: int,
    context: int,
    progress: Progress,
) -> list[Report]:
    """The model's report, and then its reference's if it has one. A float model that is quantized here is its own."""
    if reference is None and widths.quantizes and not find_source(folder).quant_format():
        reference = folder
    if reference is not None:
        _require_comparable(folder, reference)
    pieces = _tokenize(folder, text, tokens, context)
    with ExitStack() as open_files, torch.no_grad():
        models = [_open(reference, Widths(), open_files, progress)] if reference else []
        models.insert(0, _open(folder, widths, open_files, progress))
        for done, ids in enumerate(pieces, 1):
            logits = [each.logits(ids[None])[0] for each in models]
            for each, own in zip(models, logits):
                if own.isnan().any():
                    raise ValueError(f"{each.report.name} gives logits that are NaN")
            models[0].report.scores.add(ids, logits[0], logits[1] if reference else None)
            if reference:
                models[1].report.scores.add(ids, logits[1])
            progress("evaluating", done, len(pieces))
    return [each.report for each in models]


def _require_comparable(folder: ModelFolder, reference: ModelFolder) -> None:
    if find_source(reference).quant_format():
        raise ValueError(f"{reference.name} is quantized, and the model to compare with must be a float one")
    differ = vocabulary_size(folder.config()) != vocabulary_size(reference.config())
    if reference is not folder and folder.has_tokenizer() and reference.has_tokenizer():
        differ |= not _have_one_vocabulary(folder.tokenizer().get_vocab(), reference.tokenizer().get_vocab())
    if differ:
        raise ValueError(f"{folder.name} and {reference.name} have different vocabularies, and cannot be compared")


def _have_one_vocabulary(own: dict[str, int], other: dict[str, int]) -> bool:
    """A GGUF file fills the unused ids with tokens of its own, and may spell a few others differently."""
    shared = own.keys() & other.keys()
    return len(shared) >= 0.99 * len(other) and all(own[token] == other[token] for token in shared)


def _tokenize(folder: ModelFolder, text: str | None, tokens: int, context: int) -> list[Tensor]:
    config = folder.config()
    require_causal(config, folder.name)
    if not folder.has_tokenizer():
        raise FileNotFoundError(f"{folder.name} has no tokenizer files")
    tokenizer, length = folder.tokenizer(), min(context, context_length(config))
    texts = list(default_texts().values()) if text is None else [text]
    pieces = [ids for each in texts for ids in windows(tokenizer, each, max(2, tokens // len(texts)), length)]
    if not pieces:
        raise ValueError("the text has too few tokens: one is needed to read, and one to predict")
    return pieces


def _open(folder: ModelFolder, widths: Widths, open_files: ExitStack, progress: Progress) -> _Contender:
    source = find_source(folder)
    if widths.quantizes or source.quant_format():
        loaded = load_model(lambda: folder, None, widths, None, None, progress=progress)
        report = Report(folder.name, describe_widths(loaded.formats), loaded.stored_bytes, Scores())
        return _Contender(lambda ids: loaded.model(ids, use_cache=False).logits, report)
    model = skeleton_of(folder, None)
    source.check_widths(widths, model)
    source.open(model, open_files)
    weights = match_weights(model, source, folder.name)
    report = Report(folder.name, "float", stored_bytes(model, weights, {}), Scores())
    return _Contender(StreamedModel(model, weights).logits, report)
