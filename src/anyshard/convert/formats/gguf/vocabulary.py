"""Builds the tokenizer that a GGUF file describes, so that it gives llama.cpp's ids.

transformers' own conversion gives others: it does not split digits for SmolLM2 and Granite, and drops special tokens
such as DeepSeek's. Its patterns and its way to find merges are used.
"""

from collections.abc import Mapping
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.tokenization_utils_base import generate_merges

from anyshard.convert.formats.gguf.pre_tokenizers import gguf_split_patterns

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_SPECIAL_IDS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# Pre-tokenizers, by llama.cpp's names for them.
_LIKE_GPT2 = ("gpt-2", "phi-2", "olmo", "mpt", "granite-docling", "mellum", "trillion", "a.x-4.0")
_SINGLE_DIGITS = ("smollm", "refact", "starcoder", "command-r", "codeshell", "exaone", "minerva-7b")
_LIKE_LLAMA3 = ("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "midm-2.0", "lfm2", "tekken", "pixtral")
# A file names one token that ends an answer, though most chat models have another for the end of a turn.
_END_TOKENS = (
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|return|>", "<|call|>"),
    *("<|endoftext|>", "<|end_of_text|>", "<eos>"),
    # As in llama.cpp, those that start another file or repository end one too.
    *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "<|file_sep|>"),
    *("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
)
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # for the first files, which state none
_MAX_TOKEN_LENGTH = 1024  # the time to find a token's merges grows with its square


class Vocabulary:
    """What a file's metadata says of its tokens."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata
        self.tokens: list[str] = self._get("tokens", [])

    def _get(self, name: str, default: Any = None) -> Any:
        return self._metadata.get(f"tokenizer.ggml.{name}", default)

    def special_id(self, name: str) -> int | None:
        usual = _SENTENCEPIECE_IDS.get(name) if self._get("model") == "llama" else None
        token = self._get(f"{name}_token_id", usual)
        return token if self._is_id(token) else None

    def _is_id(self, token: object) -> bool:
        return type(token) is int and 0 <= token < len(self.tokens)

    def suppressed_ids(self) -> list[int]:
        return list(filter(self._is_id, self._get("suppress_tokens", [])))

    def end_ids(self) -> list[int]:
        named = [self.special_id(name) for name in ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")]
        known = {token: index for index, token in enumerate(self.tokens) if token in _END_TOKENS}
        if self._metadata.get("general.architecture") == "phi3" and "</s>" in self.tokens:
            known["</s>"] = self.tokens.index("</s>")
        if "<|return|>" in known:  # gpt-oss, whose answer has several messages
            known.pop("<|end|>", None)
        return list(dict.fromkeys(each for each in (*named, *known.values()) if each is not None))

    def tokenizer(self) -> PreTrainedTokenizerBase:
        kind, ids = self._get("model"), {token: index for index, token in enumerate(self.tokens)}
        if kind not in ("gpt2", "llama"):
            raise ValueError(f"its kind is {kind!r}, and only 'gpt2' and 'llama' can be read")
        for name in ("token_type", "merges" if kind == "gpt2" else "scores"):
            if self._get(name) is None:
                raise ValueError(f"it lacks tokenizer.ggml.{name}")
        backend = self._byte_level(ids) if kind == "gpt2" else self._sentencepiece(ids)
        backend.add_tokens(self._added_tokens())
        special_ids = {name: self.special_id(key) for name, key in _SPECIAL_IDS.items()}
        special = {name: self.tokens[token] for name, token in special_ids.items() if token is not None}
        starts_with_bos = kind == "llama" or self._get("pre") in _LIKE_LLAMA3
        adds_bos = "bos_token" in special and self._get("add_bos_token", starts_with_bos)
        return PreTrainedTokenizerFast(
            tokenizer_object=backend,
            chat_template=self._chat_template(adds_bos),
            add_bos_token=adds_bos,
            add_eos_token="eos_token" in special and self._get("add_eos_token", False),
            **special,
        )

    def _byte_level(self, ids: dict[str, int]) -> Tokenizer:
        name, patterns = self._get("pre"), gguf_split_patterns()
        merges = [tuple(merge.split(" ", 1)) for merge in self._get("merges")]
        backend = Tokenizer(models.BPE(ids, merges, ignore_merges=name in _LIKE_LLAMA3))
        if self._get("normalizer.nfc"):
            backend.normalizer = normalizers.NFC()
        steps: list[pre_tokenizers.PreTokenizer] = []
        if name in patterns:
            steps.append(pre_tokenizers.Split(Regex(patterns[name]), "isolated"))
        elif name in _SINGLE_DIGITS:
            steps.append(pre_tokenizers.Digits(individual_digits=True))
        elif name not in _LIKE_GPT2:
            raise ValueError(f"its tokenizer.ggml.pre is {name!r}, so anyshard does not know how it splits text")
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=name not in patterns)
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*steps, to_bytes]), decoders.ByteLevel()
        return backend

    def _sentencepiece(self, ids: dict[str, int]) -> Tokenizer:
        if (longest := max(map(len, self.tokens))) > _MAX_TOKEN_LENGTH:
            raise ValueError(f"it has a token of {longest:,} characters, and the limit is {_MAX_TOKEN_LENGTH:,}")
        merges = generate_merges(ids, dict(zip(self.tokens, self._scores(), strict=True)))
        unknown = self.tokens[self.special_id("unknown") or 0]
        backend = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
        encoding: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
        decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if self._get("add_space_prefix", True):
            encoding.insert(0, normalizers.Prepend(_SPACE))
            decoding.append(decoders.Strip(" ", left=1))
        backend.normalizer, backend.decoder = normalizers.Sequence(encoding), decoders.Sequence(decoding)
        return backend

    def _scores(self) -> list[float]:
        """A file made from tokenizer.json alone has one score for all tokens, which gives no order of merges.

        SentencePiece numbers its tokens in that order, except that runs of spaces are merged last.
        """
        if len(set(scores := self._get("scores"))) > 1:
            return scores
        return [-index if token.strip(_SPACE) else -len(self.tokens) for index, token in enumerate(self.tokens)]

    def _added_tokens(self) -> list[AddedToken]:
        """Those that are found whole in a text. Phi-3's take the spaces that follow them."""
        is_phi3 = self._metadata["general.architecture"] == "phi3" and self._get("model") == "llama"
        added = []
        for token, kind in zip(self.tokens, self._get("token_type"), strict=True):
            if kind in (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN) or token in _END_TOKENS:
                is_special = kind != TokenType.USER_DEFINED or token in _END_TOKENS
                rstrip = is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>")
                added.append(AddedToken(token, special=is_special, normalized=False, rstrip=rstrip))
        return added

    def _chat_template(self, adds_bos: bool) -> str | dict[str, str] | None:
        """llama.cpp starts a chat with the BOS token even if the template does not."""
        default, for_tools = (self._metadata.get(f"tokenizer.chat_template{end}") for end in ("", ".tool_use"))
        if not all(isinstance(each, str | None) for each in (default, for_tools)):
            raise ValueError("its tokenizer.chat_template is not text")
        default, for_tools = (_starting_with_bos(each) if adds_bos and each else each for each in (default, for_tools))
        return {"default": default, "tool_use": for_tools} if default and for_tools else default


def _starting_with_bos(template: str) -> str:
    """Some templates write it in one branch only, so each rendering is looked at."""
    # Jinja drops the blanks before a statement, and not those before an expression.
    ending = "{{ '' }}{% endset %}{{ '' if prompt.startswith(bos_token) else bos_token }}{{ prompt }}"
    return "{% set prompt %}\n" + template.removesuffix("\n") + ending
