"""transformers' table of the patterns by which llama.cpp's pre-tokenizers split text."""

from collections.abc import Mapping


def gguf_split_patterns() -> Mapping[str, str]:
    from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

    return GGUF_PRE_TOKENIZER_SPLITS
