"""Compares every causal family in transformers, on 3 ranks, with transformers in one process.

python -m tests.families.sweep [MODEL_TYPE ...]

Without arguments it takes about 12 minutes, and rewrites the table in docs/families.md.
"""

import re
import sys
import tempfile
import warnings
from collections.abc import Iterator

import transformers

from anyshard.distributed.launch import Workers
from tests.families.compare import LARGEST_PART, SHARES, Result, check, save
from tests.families.configs import MODEL_TYPES, NOT_COMPARED
from tests.paths import ROOT

PAGE = ROOT / "docs" / "families.md"
TIME_LIMIT = 240  # seconds for one family


def sweep(model_types) -> Iterator[tuple[str, Result | Exception]]:
    """Each family's result, or its failure. The ranks are started again after one."""
    pending = list(model_types)
    while pending:
        with Workers(len(SHARES)) as workers:
            while pending:
                model_type = pending.pop(0)
                try:
                    with tempfile.TemporaryDirectory() as folder:
                        save(model_type, folder)
                        yield model_type, workers.run(check, folder, timeout=TIME_LIMIT)[0]
                except Exception as failure:
                    yield model_type, failure
                    break


def report(results):
    right = {name: each for name, each in results.items() if isinstance(each, Result)}
    divided = [name for name, each in right.items() if each.largest_part <= LARGEST_PART]
    lines = [
        f"transformers {transformers.__version__} has {len(MODEL_TYPES)} causal families. Of the {len(results)} that "
        f"can be compared, {len(right)} are right, and {len(results) - len(right)} fail.",
        f"In {len(divided)} ({len(divided) / len(results):.1%}), no rank holds over {LARGEST_PART:.0%} of the "
        f"parameters. {sum(each.layers for each in right.values())} can be split by layers.",
        "",
        "| Model type | Split by heads | Split experts | By layers | Largest rank | In floats |",
        "| --- | --- | --- | --- | --- | --- |",
    ]
    for name, each in results.items():
        cells = ["**fails**", "", "", "", ""]
        if name in right:
            ways = ["yes" if is_used else "" for is_used in (each.heads, each.experts, each.layers)]
            cells = [*ways, f"{each.largest_part:.0%}", f"{each.float_share:.0%}"]
        lines.append(f"| `{name}` | {' | '.join(cells)} |")
    lines += ["", "| Not compared | Why |", "| --- | --- |"]
    return "\n".join(lines + [f"| `{name}` | {reason} |" for name, reason in NOT_COMPARED.items()])


def main(chosen):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    results = {}
    for model_type, result in sweep(chosen or [name for name in MODEL_TYPES if name not in NOT_COMPARED]):
        results[model_type] = result
        print(f"{model_type}: {result!r}", flush=True)
    if not chosen:
        block = f"<!-- sweep -->\n{report(results)}\n\n<!-- end -->"
        PAGE.write_text(re.sub("<!-- sweep -->.*<!-- end -->", lambda _: block, PAGE.read_text(), flags=re.S))
    return any(isinstance(each, Exception) for each in results.values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
