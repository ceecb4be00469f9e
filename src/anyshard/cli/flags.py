"""Arguments that several commands take."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Annotated, Any

import typer

from anyshard._sizes import parse_size
from anyshard.engine.options import Options
from anyshard.spec import widths
from anyshard.spec.widths import AUTO, Widths, check_method

MAX_RANKS = 1024

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="A name on the Hugging Face hub, a folder, a GGUF file, or repository:Q4_K_M."
    ),
]
Revision = Annotated[str | None, typer.Option(help="A branch, a tag or a commit of a model on the hub.")]
Adapter = Annotated[  # a list, or a second would take the place of the first without a word
    list[str] | None, typer.Option(help="A peft adapter, in a folder or on the hub, to merge into the model.")
]
Bits = Annotated[int | None, typer.Option(min=1, max=8, help="Quantize the linear layers to this many bits.")]
LayerBits = Annotated[
    list[str] | None,
    typer.Option(
        metavar="'*.down_proj=6'", help="Another width for some layers. Repeat it; the first that fits counts."
    ),
]
Size = Annotated[
    str | None,
    typer.Option(metavar="700MB", help="In place of --bits: the widths that lose least, with weights of this size."),
]
GroupSize = Annotated[
    int | None, typer.Option(help="In place of the default format: uniform codes in groups of this multiple of 32.")
]
Method = Annotated[
    str | None,
    typer.Option(metavar="trellis|uniform", help="How to quantize.  [default: what loses less for its bytes]"),
]
Ranks = Annotated[
    str | None,
    typer.Option(metavar="N|auto", help="Processes to split the model over, or one for each NUMA node.  [default: 1]"),
]
Shares = Annotated[
    str | None, typer.Option(metavar="3,1|auto", help="Each rank's part of the work, or measure the ranks to find it.")
]
Split = Annotated[
    str,
    typer.Option(
        metavar="auto|tensor|layers", help="Divide each layer, give each host some layers, or take the faster."
    ),
]
Dtype = Annotated[str, typer.Option(help="Of activations and float weights: float32, bfloat16 or float16.")]

System = Annotated[str | None, typer.Option(help="A system message, which comes before the user's.")]
MaxNewTokens = Annotated[int, typer.Option(min=1)]
Temperature = Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")]
TopP = Annotated[float, typer.Option(min=0, max=1, help="With --temperature: sample from this much probability.")]
TopK = Annotated[int, typer.Option(min=0, help="With --temperature: sample from this many tokens. 0 means all.")]
Seed = Annotated[int | None, typer.Option(min=-1, max=2**63 - 1, help="Makes sampling repeatable, unless it is -1.")]
Stop = Annotated[list[str] | None, typer.Option(help="End the answer before this text. It may be repeated.")]
CacheSize = Annotated[str, typer.Option(metavar="SIZE", help="The most memory for the KV cache, on all ranks.")]
CacheBits = Annotated[int, typer.Option(metavar="16|8", help="The bits of each number in the KV cache.")]
PrefixReuse = Annotated[bool, typer.Option(help="Reuse the cached start of an earlier prompt.")]
Speculation = Annotated[bool, typer.Option(help="Speculative decoding. It changes the speed, and never the answer.")]
DraftModel = Annotated[
    str | None, typer.Option(metavar="MODEL", help="A small model with the same tokenizer, for speculative decoding.")
]


Command = Callable[..., None]


def with_flags(name: str, build: Callable[..., Any]) -> Callable[[Command], Command]:
    """Lets commands share flags. A command gets those of `build`, whose result becomes its parameter `name`."""
    flags = inspect.signature(build).parameters

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_result(**arguments: Any) -> None:
            result = build(**{flag: arguments.pop(flag) for flag in flags})
            command(**arguments, **{name: result})

        own = [each for each in inspect.signature(command).parameters.values() if each.name != name]
        parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (*own, *flags.values())]
        with_result.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        with_result.__annotations__ = {each.name: each.annotation for each in parameters}
        return with_result

    return decorate


def sampling_flags(default_length: int) -> Callable[..., Options]:
    def build(
        max_new_tokens: MaxNewTokens = default_length,
        temperature: Temperature = 0.0,
        top_p: TopP = 1.0,
        top_k: TopK = 0,
        seed: Seed = None,
        stop: Stop = None,
    ) -> Options:
        return Options(
            max_new_tokens=max_new_tokens, temperature=temperature, top_p=top_p, top_k=top_k, seed=seed, stop=stop
        )

    return build


def parse_widths(
    bits: int | None, group_size: int | None, layer_bits: list[str] | None, size: str | None, method: str | None
) -> Widths:
    if bits is not None and size is not None:
        raise ValueError("give --bits or --size, not both: --size chooses the bits")
    by_pattern: dict[str, int] = {}
    for entry in layer_bits or ():
        pattern, _, width = (part.strip() for part in entry.rpartition("="))
        if not pattern or not re.fullmatch(r"0?[1-8]", width):
            raise ValueError(
                f"--layer-bits takes a pattern and a width from 1 to 8, such as '*.down_proj=6', not {entry!r}"
            )
        by_pattern.setdefault(pattern, int(width))
    groups: widths.GroupSize = AUTO if group_size is None else group_size
    check_method(method, bits, groups)
    return Widths(bits, groups, by_pattern, None if size is None else parse_size(size, "--size"), method)


def parse_adapter(given: list[str] | None) -> str | None:
    if given and len(given) > 1:
        raise ValueError(f"--adapter is given {len(given)} times, and only one adapter can be merged")
    return given[0] if given else None


def parse_ranks(text: str) -> int:
    try:
        ranks = int(text)
    except ValueError:
        ranks = 0
    if not 1 <= ranks <= MAX_RANKS:
        raise typer.BadParameter(
            f'{text!r} is neither in the range 1<=x<={MAX_RANKS} nor "auto"', param_hint="'--ranks'"
        )
    return ranks


def parse_shares(text: str | None, ranks: int | None) -> list[float]:
    """One share for each rank. Either option implies the other."""
    if text is None or text == "auto":
        return [1.0] * (ranks or 1)
    try:
        shares = [float(part) for part in text.split(",")]
    except ValueError:
        raise ValueError(f"--shares takes numbers with commas between, such as 3,1, or auto, not {text!r}") from None
    if len(shares) > MAX_RANKS:
        raise ValueError(f"--shares has {len(shares)} numbers, and the limit is {MAX_RANKS}")
    if ranks not in (None, len(shares)):
        raise ValueError(f"--shares has {len(shares)} numbers, but there are {ranks} ranks")
    from anyshard.layout import check_shares

    return check_shares(shares, len(shares))
