"""The short text that ships with anyshard, as a model's ids."""

import warnings
from importlib.resources import files

import torch
from huggingface_hub import is_offline_mode
from torch import Tensor
from transformers import PreTrainedModel

from anyshard.convert.formats.folder import ModelFolder
from anyshard.models.language_model import vocabulary_size

_MOST_TOKENS = 512


def sample_ids(folder: ModelFolder, model: PreTrainedModel) -> Tensor:
    """Prose, code and several languages. A model whose tokenizer cannot give those gets seeded random ids."""
    vocabulary = vocabulary_size(model.config)
    ids = [each for each in _tokenize(folder) if each < vocabulary]
    if len(ids) > 1:
        return torch.tensor(ids[:_MOST_TOKENS])
    return torch.randint(vocabulary, (_MOST_TOKENS,), generator=torch.Generator().manual_seed(0))


def _tokenize(folder: ModelFolder) -> list[int]:
    if not folder.has_tokenizer() and (folder.is_local or not is_offline_mode()):
        return []
    text = files(__package__).joinpath("sample.txt").read_text(encoding="utf-8")
    try:
        if not folder.has_tokenizer():
            raise FileNotFoundError(f"{folder.name} has no tokenizer in the cache")
        return folder.tokenizer()(text, verbose=False)["input_ids"]
    except Exception as error:  # the weights are of use without it, and tokenizers raise plain Exceptions
        warnings.warn(f"quantizing with random ids, which loses a little more than with text: {error}", stacklevel=1)
        return []
