"""Turns an answer's tokens into text as they come, and finds its stop strings."""

from collections.abc import Sequence
from typing import Any

from tokenizers import Tokenizer, models
from tokenizers.decoders import Decoder, DecodeStream

# A stream decodes all the tokens that have given no text yet at each step, so a long run of them is ended.
_MOST_PENDING_TOKENS = 64


class Vocabulary:
    """What decoding needs of a tokenizer."""

    def __init__(self, tokenizer: Any) -> None:
        self.backend: Tokenizer = tokenizer.backend_tokenizer if tokenizer.is_fast else _as_backend(tokenizer)
        self.special_tokens = special_tokens_of(tokenizer)
        # An answer follows other text. A SentencePiece tokenizer would drop the space that starts a text.
        self._earlier: list[int] = tokenizer.encode("a", add_special_tokens=False)

    def new_stream(self) -> DecodeStream:
        return DecodeStream(self._earlier)

    def text_of(self, token: int) -> str | None:
        """None unless it is made of whole characters."""
        return self.new_stream().step(self.backend, token)


def special_tokens_of(tokenizer: Any) -> dict[int, str]:
    added, named = tokenizer.added_tokens_decoder, set(tokenizer.all_special_ids)
    return {number: token.content for number, token in added.items() if token.special or number in named}


def _as_backend(tokenizer: Any) -> Tokenizer:
    """A decoding twin of a tokenizer that is written in Python."""

    class Joiner:
        def decode_chain(self, tokens: list[str]) -> list[str]:
            return [tokenizer.convert_tokens_to_string(tokens)]

    backend = Tokenizer(models.WordLevel(tokenizer.get_vocab()))
    backend.decoder = Decoder.custom(Joiner())
    return backend


class _Detokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self._stream = vocabulary, vocabulary.new_stream()
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        """Returns the text that this token completes."""
        self._pending.append(token)
        try:
            text = self._stream.step(self._vocabulary.backend, token)
        except Exception:  # with byte fallback, a bad byte changes the text of the bytes before it
            return self.flush()
        if text is None:
            return self.flush() if len(self._pending) == _MOST_PENDING_TOKENS else ""
        self._pending = []
        return text

    def flush(self) -> str:
        """The text of the tokens that have given none yet."""
        pending, self._pending, self._stream = self._pending, [], self._vocabulary.new_stream()
        return self._vocabulary.backend.decode(pending, skip_special_tokens=False)


class AnswerText:
    """The text of one answer. It ends before the first of `stop`, or after the first of `endings`."""

    def __init__(
        self,
        vocabulary: Vocabulary | None,
        stop: Sequence[str],
        endings: Sequence[str],
        shows_special_tokens: bool = False,
    ) -> None:
        self._detokenizer = vocabulary and _Detokenizer(vocabulary)
        self._hidden = {} if vocabulary is None or shows_special_tokens else vocabulary.special_tokens
        self._stop, self._endings = stop, endings
        self._taken = 0
        self.text = ""
        self.has_stopped = False

    def add(self, token: int) -> None:
        """A special token is left out, unless a stop string spells it."""
        name = self._hidden.get(token)
        if self._detokenizer and (name is None or any(name in each for each in self._stop)):
            self._extend(self._detokenizer.add(token))

    def finish(self) -> None:
        """Adds any unfinished character, and lets `take` give the text that it has held back."""
        if self._detokenizer and not self.has_stopped:
            self._extend(self._detokenizer.flush())
        self._stop = ()

    def take(self) -> str:
        """The text since the last call, short of any that may turn out to be the start of a stop string."""
        end = len(self.text)
        for string in self._stop:
            starts = range(max(self._taken, len(self.text) - len(string) + 1), end)
            end = next((start for start in starts if string.startswith(self.text[start:])), end)
        piece, self._taken = self.text[self._taken : end], end
        return piece

    def _extend(self, piece: str) -> None:
        searched = len(self.text)
        self.text += piece
        matches = []
        for string in (*self._stop, *self._endings):
            start = self.text.find(string, max(0, searched - len(string) + 1))
            if start >= 0:
                end = start + len(string)
                matches.append((end, start if string in self._stop else end))
        if matches:
            _, cut = min(matches)  # the one that is complete first, however the text falls into tokens
            self.text, self.has_stopped = self.text[:cut], True
