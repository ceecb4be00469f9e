"""Turns an answer's tokens into text as they come, and finds its stop strings."""

from collections.abc import Sequence

from anyshard.chat.tokenizer import Tokenizer

# A stream decodes all the tokens that have given no text yet at each step, so a long run of them is ended.
_MOST_PENDING_TOKENS = 64


class _Detokenizer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._stream = tokenizer, tokenizer.new_stream()
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        """Returns the text that this token completes."""
        self._pending.append(token)
        try:
            text = self._stream.step(self._tokenizer.backend, token)
        except Exception:  # with byte fallback, a bad byte changes the text of the bytes before it
            return self.flush()
        if text is None:
            return self.flush() if len(self._pending) == _MOST_PENDING_TOKENS else ""
        self._pending = []
        return text

    def flush(self) -> str:
        """The text of the tokens that have given none yet."""
        pending, self._pending, self._stream = self._pending, [], self._tokenizer.new_stream()
        return self._tokenizer.backend.decode(pending, skip_special_tokens=False)


class AnswerText:
    """The text of one answer. It ends before the first of `stop`, or after the first of `endings`."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        stop: Sequence[str],
        endings: Sequence[str],
        shows_special_tokens: bool = False,
    ) -> None:
        self._detokenizer = tokenizer and _Detokenizer(tokenizer)
        self._hidden = {} if tokenizer is None or shows_special_tokens else tokenizer.special_tokens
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
