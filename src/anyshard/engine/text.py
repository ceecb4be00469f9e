"""Turns an answer's tokens into text as they come, and finds its stop strings."""

from collections.abc import Sequence
from typing import Any

INCOMPLETE_CHARACTER = "\ufffd"  # what a tokenizer decodes a part of a character to


class Detokenizer:
    """Decodes each token after those before it. Its text can depend on them, and a character can span several."""

    def __init__(self, tokenizer: Any, shows_special_tokens: bool) -> None:
        self._tokenizer, self._skips_special_tokens = tokenizer, not shows_special_tokens
        # An answer follows other text. A SentencePiece tokenizer would drop the space that starts a text.
        self._earlier: list[int] = tokenizer.encode("a", add_special_tokens=False)
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        """Returns the text that this token completes."""
        self._pending.append(token)
        text = self.rest()
        if not text or text.endswith(INCOMPLETE_CHARACTER):
            return ""
        self._earlier, self._pending = self._pending, []
        return text

    def rest(self) -> str:
        """The text of the tokens that have given none yet."""
        earlier_text = self._decode(self._earlier)
        text = self._decode(self._earlier + self._pending)
        return text[len(earlier_text) :] if text.startswith(earlier_text) else self._decode(self._pending)

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(
            tokens, skip_special_tokens=self._skips_special_tokens, clean_up_tokenization_spaces=False
        )


class AnswerText:
    """The text of one answer. It ends before the first of `stop`, or after the first of `endings`."""

    def __init__(
        self, tokenizer: Any, stop: Sequence[str], endings: Sequence[str], shows_special_tokens: bool = False
    ) -> None:
        self._detokenizer = None if tokenizer is None else Detokenizer(tokenizer, shows_special_tokens)
        self._stop, self._endings = stop, endings
        self._taken = 0
        self.text = ""
        self.has_stopped = False

    def add(self, token: int) -> None:
        if self._detokenizer:
            self._extend(self._detokenizer.add(token))

    def finish(self) -> None:
        """Adds any unfinished character, and lets `take` give the text that it has held back."""
        if self._detokenizer and not self.has_stopped:
            self._extend(self._detokenizer.rest())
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
