"""anyshard plan"""

from anyshard.cli import display, options


def plan(
    model: options.Model,
    ranks: options.Ranks = None,
    shares: options.Shares = None,
    bits: options.Bits = None,
    group_size: options.GroupSize = 32,
    dtype: options.Dtype = "float32",
) -> None:
    """Show what each rank would hold, from the model's config alone."""
    parts = options.parse_shares(shares, ranks)
    from anyshard.models.summary import summarize

    display.print_summaries(display.console(), summarize(model, parts, bits, group_size, dtype))
