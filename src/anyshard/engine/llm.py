"""The public face of the engine."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Literal, Self

from anyshard.chat.prompts import Messages, is_conversation
from anyshard.engine.client import Client, Stream
from anyshard.engine.commands import Answer
from anyshard.engine.loading import Loader
from anyshard.engine.options import Options
from anyshard.engine.settings import DEFAULT_CACHE_BYTES, Settings
from anyshard.layout import check_shares
from anyshard.spec.widths import GroupSize, Widths
from anyshard.system.numa import one_for_each_node
from anyshard.system.process_pool import check_local_ranks

if TYPE_CHECKING:
    import torch


class LLM:
    """A causal language model that stays loaded on its ranks. Any number of threads may use it at once.

    A native model is converted on its first use, and mapped from then on. The model's arguments are those of
    `from_pretrained`. The KV cache takes at most `cache_bytes` on all ranks together; past that, requests wait.
    """

    def __init__(
        self,
        name_or_path: str | os.PathLike[str],
        ranks: int | Literal["auto"] = 1,
        shares: Sequence[float] | Literal["auto"] | None = None,
        bits: int | None = None,
        split: str = "auto",
        *,
        group_size: GroupSize = "auto",
        method: str | None = None,
        layer_bits: Mapping[str, int] | None = None,
        dtype: "torch.dtype | str | None" = None,
        revision: str | None = None,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
        cache_bits: int = 16,
        prefix_reuse: bool = True,
        speculation: bool = True,
        draft_model: str | os.PathLike[str] | None = None,
        adapter: str | os.PathLike[str] | None = None,
    ) -> None:
        cores = None
        if ranks == "auto":
            ranks, cores = one_for_each_node()
        check_local_ranks(ranks)
        if isinstance(shares, str) and shares != "auto":
            raise ValueError(f'shares must be numbers or "auto", not {shares!r}')
        given = None if isinstance(shares, str) else shares
        settings = Settings(
            model=os.fspath(name_or_path),
            revision=revision,
            adapter=None if adapter is None else os.fspath(adapter),
            shares=check_shares(given, len(given) if given is not None and ranks == 1 else ranks),
            finds_shares=isinstance(shares, str),
            split=split,
            cores=cores,
            is_pinned=cores is not None,
            widths=Widths(bits, group_size, {} if layer_bits is None else layer_bits, method=method),
            dtype=str(dtype or "float32").removeprefix("torch."),
            cache_bytes=cache_bytes,
            cache_bits=cache_bits,
            prefix_reuse=prefix_reuse,
            speculation=speculation,
            draft_model=None if draft_model is None else os.fspath(draft_model),
        )
        self._client = Client(Loader(settings, settings.find_sources()))

    @property
    def backend(self) -> str:
        """What runs the model: "native" or "transformers"."""
        return self._client.info.backend

    def generate(
        self,
        prompts: str | Iterable[str | Sequence[int]],
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int = 0,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        logprobs: bool = False,
        ignore_eos: bool = False,
        *,
        min_p: float = 0.0,
        repetition_penalty: float | None = None,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        logit_bias: Mapping[int, float] | None = None,
        response_format: Mapping[str, Any] | None = None,
        prompt_logprobs: bool = False,
        top_logprobs: int = 0,
        cache_salt: str | None = None,
    ) -> list[Answer]:
        """Continues each prompt, a string or a list of ids, with no chat template. If one is bad, none is started."""
        options = Options(
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            seed=seed,
            stop=stop,
            logprobs=logprobs,
            ignore_eos=ignore_eos,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
            logit_bias=logit_bias,
            response_format=response_format,
            prompt_logprobs=prompt_logprobs,
            top_logprobs=top_logprobs,
            cache_salt=cache_salt,
        )
        if isinstance(prompts, Mapping):
            raise TypeError('prompts must be a list. Give a tokenizer\'s "input_ids", or give messages to chat()')
        all_prompts = [prompts] if isinstance(prompts, str) else prompts
        return self._answer(_encode_each(self._client.encoder.encode, all_prompts), options)

    def chat(self, messages: Messages | Sequence[Messages], **options: Any) -> Any:
        """Returns the answer to a conversation, or a list of answers to a list of them. It has `generate`'s options."""
        encode, checked = self._client.encoder.encode_chat, Options.from_keywords(options)
        if isinstance(messages, (list, tuple)) and messages and not is_conversation(messages):
            return self._answer(_encode_each(encode, messages), checked)
        return self._answer([encode(messages)], checked)[0]  # type: ignore[arg-type]

    def stream(self, prompt_or_messages: str | Sequence[int] | Messages, **options: Any) -> Stream:
        """Starts an answer, and returns an iterator over the pieces of its text. It has `generate`'s options."""
        encoder = self._client.encoder
        encode: Callable[[Any], list[int]] = (
            encoder.encode_chat if is_conversation(prompt_or_messages) else encoder.encode
        )
        return self._client.start([encode(prompt_or_messages)], Options.from_keywords(options), streams=True)[0]

    def close(self) -> None:
        """Ends the ranks and frees their memory. Calls that are still waiting raise."""
        self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _answer(self, prompts: list[list[int]], options: Options) -> list[Answer]:
        with ExitStack() as unfinished:  # Ctrl-C cancels them
            streams = [unfinished.enter_context(each) for each in self._client.start(prompts, options, streams=False)]
            return [stream.answer() for stream in streams]


def _encode_each(encode: Callable[[Any], list[int]], prompts: Iterable[Any]) -> list[list[int]]:
    encoded = []
    for index, prompt in enumerate(prompts):
        try:
            encoded.append(encode(prompt))
        except TypeError as error:
            raise TypeError(f"prompt {index}: {error}") from None
        except ValueError as error:
            raise ValueError(f"prompt {index}: {error}") from None
    return encoded
