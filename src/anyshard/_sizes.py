"""Numbers of bytes, for people to read."""


def size_text(nbytes: int) -> str:
    for unit, factor in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if nbytes >= factor:
            return f"{nbytes / factor:.3g} {unit}" if nbytes < 999 * factor else f"{nbytes // factor} {unit}"
    return f"{nbytes} B"
