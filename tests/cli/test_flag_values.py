"""Whatever is typed for a flag gives usable numbers, or an error that names the flag."""

import math
from contextlib import contextmanager

import typer
from hypothesis import given, settings
from hypothesis import strategies as st

from anyshard.cli import described_hosts, flags

NUMBERS = ["0", "1", "8", "1.5", ".5", "9" * 18, "9" * 5000, "-1", "1e999", "nan", "inf", "\N{SUPERSCRIPT TWO}"]
WORDS = ["k", "M", "G", "T", "i", "B", "bit", "/s", "ms", "us", "count", "memory", "read", "compute", "here", "auto"]
TEXTS = st.lists(st.sampled_from([*NUMBERS, *WORDS, *"=,.* "]) | st.text(max_size=1), max_size=6).map("".join)


@contextmanager
def any_error_names(*words):
    try:
        yield
    except (ValueError, typer.BadParameter) as error:
        message = f"{error} {getattr(error, 'param_hint', '')}"
        assert any(word in message for word in words), message


def are_usable(numbers):
    return all(math.isfinite(each) and each >= 0 for each in numbers if each is not None)


@settings(max_examples=300)
@given(TEXTS, st.sampled_from(["count", "memory", "read", "compute"]))
def test_any_text(text, field):
    with any_error_names("--size"):
        assert are_usable([flags.parse_size(text, "--size")])
    with any_error_names("--ranks"):
        assert 1 <= flags.parse_ranks(text) <= flags.MAX_RANKS
    with any_error_names("shares"):
        shares = flags.parse_shares(text, None)
        assert are_usable(shares) and any(shares)
    with any_error_names("--layer-bits", "layer_bits"):
        assert set(flags.parse_widths(4, None, [f"*={text}"], None, None).layer_bits.values()) <= set(range(1, 9))
    with any_error_names("--host"):
        assert are_usable(described_hosts.parse_host(f"{field}={text}"))
    with any_error_names("--latency"):
        assert are_usable(described_hosts.parse_link(text, "1Gbit"))
    with any_error_names("--bandwidth"):
        assert 0 < described_hosts.parse_link("1ms", text).bandwidth < math.inf
