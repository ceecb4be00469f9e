"""/v1/completions"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from anyshard.engine.commands import Answer, Prompt, Update
from anyshard.server import logprobs
from anyshard.server.bodies import CompletionBody
from anyshard.server.replies import Json, Names, Reply
from anyshard.server.served_model import ServedModel, require_few_answers

_NAMES = Names("cmpl-", "text_completion", "text_completion")


class _PromptText(NamedTuple):
    tokens: list[int]
    text: str
    offsets: list[int]  # of each token in the text, if they are wanted


def prepare_completion(model: ServedModel, data: bytes, most_answers: int) -> Reply:
    body = CompletionBody.model_validate_json(data)
    model.require_name(body.model)
    require_few_answers(body.answers, most_answers)
    prompts: list[Prompt] = []
    choices: list[_Choice] = []
    for given in body.prompts:
        prompt = _read_prompt(model, body, given)
        # The engine takes a prompt that is to get no answer only to score it.
        scores_prompt = (body.echo and body.logprobs is not None) or body.max_tokens == 0
        options = model.options_of(
            body,
            len(prompt.tokens),
            body.max_tokens,
            logprobs=body.logprobs is not None,
            prompt_logprobs=scores_prompt,
            top_logprobs=body.logprobs or 0,
        )
        prompts += model.prompts_for(body, prompt.tokens, options)
        choices += [_Choice(body, prompt, model.spellings) for _ in range(body.n)]
    return Reply(_NAMES, model.name, body, prompts, choices)


def _read_prompt(model: ServedModel, body: CompletionBody, given: Any) -> _PromptText:
    encoder = model.client.encoder
    tokens = encoder.encode(given)
    if isinstance(given, str):
        wants_offsets = body.echo and body.logprobs is not None
        return _PromptText(tokens, given, encoder.token_offsets(given) if wants_offsets else [])
    if not body.echo and body.logprobs is None:
        return _PromptText(tokens, "", [])  # its text would not be used
    pieces = [model.spellings.bytes_of(token) for token in tokens]
    offsets = logprobs.Offsets(0)
    return _PromptText(tokens, b"".join(pieces).decode(errors="replace"), list(map(offsets.advance, pieces)))


class _Choice:
    def __init__(self, body: CompletionBody, prompt: _PromptText, spellings: logprobs.Spellings) -> None:
        self._prompt, self._spellings = prompt, spellings
        self._owes_echo, self._has_logprobs = body.echo, body.logprobs is not None
        self._offsets = logprobs.Offsets(len(prompt.text))

    def opening(self) -> Iterator[Json]:
        return iter(())

    def chunks(self, update: Update) -> Iterator[Json]:
        yield self._next_part(update)

    def whole(self, update: Update) -> Json:
        return self._next_part(update)

    def _next_part(self, update: Update) -> Json:
        echoes, self._owes_echo = self._owes_echo, False
        return {
            "text": self._prompt.text + update.text if echoes else update.text,
            "logprobs": self._logprobs(update, echoes) if self._has_logprobs else None,
            "finish_reason": update.outcome.finish_reason if isinstance(update.outcome, Answer) else None,
        }

    def _logprobs(self, update: Update, echoes: bool) -> Json:
        spellings = self._spellings
        offsets = [
            self._offsets.advance(b"" if score.token in spellings.special_tokens else spellings.bytes_of(score.token))
            for score in update.scores
        ]
        if not echoes:
            return logprobs.for_completion(None, update.scores, offsets, spellings)
        scores = [*update.prompt_scores, *update.scores]
        return logprobs.for_completion(self._prompt.tokens[0], scores, self._prompt.offsets + offsets, spellings)
