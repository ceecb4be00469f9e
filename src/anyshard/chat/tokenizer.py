"""A model's tokenizer and chat template, with transformers' results and without importing it."""

import datetime
import functools
import json
from typing import Any, NamedTuple, NoReturn

import jinja2
import tokenizers
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from tokenizers.decoders import Decoder, DecodeStream

from anyshard.spec.model_spec import TokenizerSettings


class Encoded(NamedTuple):
    ids: list[int]
    spans: list[tuple[int, int]]  # the characters of each token, if the tokenizer can tell


class Tokenizer:
    """Any thread may use it."""

    def __init__(self, settings: TokenizerSettings, tokenizer_json: str | None, in_python: Any = None) -> None:
        """One that has no JSON needs transformers' own tokenizer, `in_python`."""
        self.settings, self._in_python = settings, None if tokenizer_json else in_python
        self.special_tokens = {number: settings.added_tokens[number] for number in settings.special_ids}
        self.backend = tokenizers.Tokenizer.from_str(tokenizer_json) if tokenizer_json else _decoding_twin(in_python)
        self.backend.no_padding()
        self.backend.no_truncation()
        self.backend.encode_special_tokens = settings.splits_special_tokens
        # An answer follows other text. A SentencePiece tokenizer would drop the space that starts a text.
        self._earlier = self.encode("a", add_special_tokens=False).ids

    def encode(self, text: str, add_special_tokens: bool = True) -> Encoded:
        if self._in_python is not None:
            return Encoded(self._in_python.encode(text, add_special_tokens=add_special_tokens, verbose=False), [])
        found = self.backend.encode(text, add_special_tokens=add_special_tokens)
        return Encoded(found.ids, found.offsets)

    def new_stream(self) -> DecodeStream:
        return DecodeStream(self._earlier)

    def text_of(self, token: int) -> str | None:
        """None unless it is made of whole characters."""
        return self.new_stream().step(self.backend, token)

    def render(self, messages: list[dict[str, Any]], **variables: Any) -> str:
        """The prompt for the assistant's next message. A template may raise anything."""
        source = self.settings.chat_template
        if isinstance(source, dict):
            name = "tool_use" if variables.get("tools") is not None and "tool_use" in source else "default"
            if name not in source:
                raise ValueError(f"the model has no default chat template, but only {', '.join(source)}")
            source = source[name]
        given = {"tools": None, "documents": None} | self.settings.named_tokens | variables
        return _compile(source).render(given, messages=messages, add_generation_prompt=True)


def _decoding_twin(tokenizer: Any) -> tokenizers.Tokenizer:
    class Joiner:
        def decode_chain(self, tokens: list[str]) -> list[str]:
            return [tokenizer.convert_tokens_to_string(tokens)]

    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(tokenizer.get_vocab()))
    backend.decoder = Decoder.custom(Joiner())
    return backend


@functools.lru_cache(16)
def _compile(source: str) -> jinja2.Template:
    """A template comes with a model, from anyone, so it runs in the sandbox."""
    extensions = [loopcontrols, _GenerationTag]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _refuse, "strftime_now": _now, "namespace": _PublicNamespace}
    return environment.from_string(source)


class _GenerationTag(Extension):
    """`{% generation %}` marks an answer for training, and means nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _PublicNamespace(Namespace):
    """With attributes such as `__class__`, a namespace could pass for another kind of object."""

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_") and name != "_Namespace__attrs":
            return object.__getattribute__(self, name)
        return super().__getattribute__(name)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """jinja2's own filter escapes for HTML, and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _now(form: str) -> str:
    return datetime.datetime.now().strftime(form)
