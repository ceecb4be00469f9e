"""From messages to tokens and back: the tokenizer, the chat template, the detokenizer and grammars."""
