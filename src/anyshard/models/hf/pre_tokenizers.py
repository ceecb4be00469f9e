"""transformers' table of the patterns by which llama.cpp's pre-tokenizers split text."""

from collections.abc import Mapping


def gguf_split_patterns() -> Mapping[str, str]:
    try:
        from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS
    except ImportError:
        raise RuntimeError("it needs transformers 5.21 or newer: run `pip install -U transformers`") from None
    # transformers gives Pixtral the pattern of Llama 3, and llama.cpp that of Mistral's other models.
    return GGUF_PRE_TOKENIZER_SPLITS | {"pixtral": GGUF_PRE_TOKENIZER_SPLITS["tekken"]}
