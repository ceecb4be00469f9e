"""Numbers of bytes, as people read and write them."""

import re


def size_text(nbytes: int) -> str:
    for unit, factor in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if nbytes >= factor:
            return f"{nbytes / factor:.3g} {unit}" if nbytes < 999 * factor else f"{nbytes // factor} {unit}"
    return f"{nbytes} B"


_PREFIXES = ("", "k", "m", "g", "t")


def parse_size(text: str, option: str) -> int:
    found = re.fullmatch(r"(\d{1,18}(?:\.\d*)?) *(?:([kmgt])(i?))?b?", text.strip().lower())
    if not found:
        raise ValueError(f"{option} takes a number and a unit, such as 700MB or 1.5GiB, not {text!r}")
    number, prefix, is_binary = found.groups("")
    return round(float(number) * (1024 if is_binary else 1000) ** _PREFIXES.index(prefix))
