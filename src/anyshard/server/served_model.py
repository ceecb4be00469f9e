"""The model that is served, and how a request's fields become prompts for it."""

from dataclasses import replace
from typing import Any

from anyshard.chat.prompts import PromptTooLong
from anyshard.engine.client import Client
from anyshard.engine.commands import Prompt
from anyshard.engine.options import Options
from anyshard.server.bodies import Body
from anyshard.server.errors import ApiError
from anyshard.server.logprobs import Spellings
from anyshard.server.parsers import usable_response_template

# The fields of a body that the engine takes as they are.
_PENALTIES = ("presence_penalty", "frequency_penalty", "repetition_penalty")
_OPTIONS = ("temperature", "top_p", "min_p", "seed", "stop", "ignore_eos", "logit_bias", "response_format", *_PENALTIES)
# Of one request, each of which takes some hundreds of bytes until it has been sent.
MAX_LOGPROBS = 1 << 20
_USUAL_ANSWER_TOKENS = 4096


class ServedModel:
    def __init__(self, name: str, client: Client, ranks: list[dict[str, int]]) -> None:
        """`ranks` says what each holds."""
        self.name, self.client, self.ranks = name, client, ranks
        self.longest = client.info.longest
        self.tokenizer = client.encoder.require_tokenizer()
        self.response_template = usable_response_template(self.tokenizer)
        self.spellings = Spellings(self.tokenizer, client.grammars)

    def require_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            message = f"this server has the model {self.name!r}, and not {name!r}"
            raise ApiError(404, message, param="model", code="model_not_found")

    def options_of(self, body: Body, prompt_tokens: int, max_tokens: int | None, **others: Any) -> Options:
        if max_tokens is not None and prompt_tokens + max_tokens > self.longest:
            raise PromptTooLong(
                f"the prompt has {prompt_tokens} tokens and the answer may have {max_tokens}, "
                f"but the model holds {self.longest} in all"
            )
        options = Options(
            max_new_tokens=max(1, self.longest - prompt_tokens) if max_tokens is None else max_tokens,
            cache_salt=body.cache_salt,
            top_k=max(0, body.top_k),  # vLLM has -1 for no limit
            **{name: getattr(body, name) for name in _OPTIONS},
            **others,
        )
        if not options.logprobs:
            return options
        room = MAX_LOGPROBS // (body.answers * (options.top_logprobs + 1)) - prompt_tokens * options.prompt_logprobs
        if max_tokens is None and room >= _USUAL_ANSWER_TOKENS:
            return replace(options, max_new_tokens=min(room, options.max_new_tokens))
        if options.max_new_tokens > room:
            raise ValueError(
                f"the request may take more than {MAX_LOGPROBS:,} log-probabilities, which is the limit: ask for "
                "fewer answers, a lower max_tokens or fewer top_logprobs"
            )
        return options

    def prompts_for(self, body: Body, tokens: list[int], options: Options, **keywords: Any) -> list[Prompt]:
        """One for each of the body's `n` answers. The keywords are those of `Client.prepare`."""
        return [
            self.client.prepare(
                tokens, _with_later_seed(options, index), streams=body.stream, cache_key=body.cache_key, **keywords
            )
            for index in range(body.n)
        ]


def require_few_answers(count: int, most: int) -> None:
    if count > most:
        raise ValueError(f"the request asks for {count} answers, and the limit is {most}")


def _with_later_seed(options: Options, steps: int) -> Options:
    if options.seed is None or steps == 0:
        return options
    seed = options.seed + steps + (options.seed < -1 <= options.seed + steps)  # -1 would be no seed
    return replace(options, seed=seed if seed < 2**63 else seed - 2**64)  # it wraps round, as a signed 64-bit number
