"""The measured blocks of docs/benchmarks.md. Each lies between `<!-- name variant -->` and `<!-- end -->`."""

import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
_PAGE = DOCS / "benchmarks.md"


def _blocks(name: str, text: str) -> dict[str, re.Match[str]]:
    return {block[1]: block for block in re.finditer(rf"<!-- {name} ?(\w*) -->\n(.*?)<!-- end -->\n", text, re.S)}


def write(name: str, variant: str, content: str) -> None:
    """Replaces the variant's block, or adds one after the name's last."""
    text = _PAGE.read_text()
    blocks, block = _blocks(name, text), f"<!-- {f'{name} {variant}'.strip()} -->\n{content}\n\n<!-- end -->\n"
    if variant in blocks:
        start, stop = blocks[variant].span()
    else:
        start = stop = max(each.end() for each in blocks.values())
        block = f"\n{block}"
    _PAGE.write_text(text[:start] + block + text[stop:])


def tables(name: str) -> dict[str, list[dict[str, str]]]:
    """For each variant, the rows of its table by column."""
    found = {}
    for variant, block in _blocks(name, _PAGE.read_text()).items():
        lines = [line[1:-1].split("|") for line in block[2].splitlines() if line.startswith("|")]
        header, _, *rows = ([cell.strip() for cell in line] for line in lines)
        found[variant] = [dict(zip(header, row)) for row in rows]
    return found
