"""transformers' table of the patterns by which llama.cpp's pre-tokenizers split text."""

from collections.abc import Mapping

from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS


def gguf_split_patterns() -> Mapping[str, str]:
    # transformers gives Pixtral the pattern of Llama 3, and llama.cpp that of Mistral's other models.
    return GGUF_PRE_TOKENIZER_SPLITS | {"pixtral": GGUF_PRE_TOKENIZER_SPLITS["tekken"]}
