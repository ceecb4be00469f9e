"""The model that is served, and how a request's fields become prompts for it."""

from dataclasses import replace
from typing import Any

from anyshard.engine.client import Client
from anyshard.engine.messages import Prompt
from anyshard.engine.options import Options
from anyshard.engine.prompts import PromptTooLong
from anyshard.server.bodies import Body
from anyshard.server.conversations import ChatTemplate
from anyshard.server.errors import ApiError
from anyshard.server.logprobs import Spellings

# The fields of a body that the engine takes as they are.
_PENALTIES = ("presence_penalty", "frequency_penalty", "repetition_penalty")
_OPTIONS = ("temperature", "top_p", "min_p", "seed", "stop", "ignore_eos", "logit_bias", "response_format", *_PENALTIES)


class ServedModel:
    def __init__(self, name: str, client: Client, ranks: list[dict[str, int]]) -> None:
        """`ranks` says what each holds."""
        self.name, self.client, self.ranks = name, client, ranks
        self.longest = client.info.longest
        self.chat_template = ChatTemplate(client.encoder)
        self.spellings = Spellings(client.encoder.tokenizer, client.grammars)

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
        return Options(
            max_new_tokens=self.longest if max_tokens is None else max_tokens,
            top_k=max(0, body.top_k),  # vLLM has -1 for no limit
            **{name: getattr(body, name) for name in _OPTIONS},
            **others,
        )

    def prompts_for(self, body: Body, tokens: list[int], options: Options, **keywords: Any) -> list[Prompt]:
        """One for each of the body's `n` answers. The keywords are those of `Client.prepare`."""
        return [
            self.client.prepare(tokens, _with_later_seed(options, index), streams=body.stream, **keywords)
            for index in range(body.n)
        ]


def require_few_answers(count: int, most: int) -> None:
    if count > most:
        raise ValueError(f"the request asks for {count} answers, and the limit is {most}")


def _with_later_seed(options: Options, steps: int) -> Options:
    if options.seed is None or steps == 0:
        return options
    seed = options.seed + steps
    return replace(options, seed=seed if seed < 2**63 else seed - 2**64)  # it wraps round, as a signed 64-bit number
