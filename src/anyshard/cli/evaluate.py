"""anyshard eval"""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from anyshard._sizes import size_text
from anyshard.cli import display, flags, startup
from anyshard.cli.inputs import read_text_file
from anyshard.system.resources import usable_threads

if TYPE_CHECKING:
    from anyshard.quality.comparison import Report


def evaluate(
    model: flags.Model,
    against: Annotated[
        str | None,
        typer.Option(metavar="FLOAT_MODEL", help="The model to compare with. With --bits or --size, MODEL itself."),
    ] = None,
    text: Annotated[Path | None, typer.Option(help="A text file. By default, prose and code from Python.")] = None,
    bits: flags.Bits = None,
    layer_bits: flags.LayerBits = None,
    size: flags.Size = None,
    method: flags.Method = None,
    group_size: flags.GroupSize = None,
    tokens: Annotated[int, typer.Option(min=2, help="How much of the text to read, from its start.")] = 4096,
    context: Annotated[int, typer.Option(min=2, help="The tokens that the model reads at a time.")] = 512,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")] = False,
    revision: flags.Revision = None,
    adapter: flags.Adapter = None,
) -> None:
    """Measure a model's perplexity and size, and how far it is from a float model."""
    widths, log = flags.parse_widths(bits, group_size, layer_bits, size, method), display.console(stderr=True)
    content = None if text is None else read_text_file(text)
    startup.set_threads(usable_threads())
    from anyshard.convert.formats.opening import find_model
    from anyshard.quality.comparison import compare

    with display.plain_warnings(log), display.progress_bar(log) as progress:
        folder = find_model(model, revision, flags.parse_adapter(adapter))
        reference = None if against is None else find_model(against)
        reports = compare(folder, widths, reference, content, tokens, context, progress)
    (_print_json if as_json else _print_table)(reports)


def _print_table(reports: list["Report"]) -> None:
    rows = [
        [each.name, each.weights, size_text(each.nbytes), each.scores.tokens, f"{each.scores.perplexity:.3f}"]
        for each in reports
    ]
    header = ["model", "weights", "size", "tokens", "perplexity"]
    if len(reports) > 1:
        header += ["KL", "same top token"]
        rows[0] += [f"{reports[0].scores.kl:.3g}", f"{reports[0].scores.agreement:.1%}"]
    display.print_table(display.console(), header, rows, left=2)


def _print_json(reports: list["Report"]) -> None:
    def number(value: float) -> float | None:
        return value if math.isfinite(value) else None  # JSON has no infinity

    found, *reference = [
        {
            "model": each.name,
            "weights": each.weights,
            "bytes": each.nbytes,
            "perplexity": number(each.scores.perplexity),
        }
        for each in reports
    ]
    scores = reports[0].scores
    comparison = {
        "tokens": scores.tokens,
        "kl": number(scores.kl) if reference else None,
        "top_token_agreement": scores.agreement if reference else None,
        "against": reference[0] if reference else None,
    }
    print(json.dumps(found | comparison, indent=2))
