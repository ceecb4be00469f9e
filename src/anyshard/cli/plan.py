"""anyshard plan"""

from anyshard.cli import display, options


def plan(
    model: options.Model,
    ranks: options.Ranks = None,
    shares: options.Shares = None,
    bits: options.Bits = None,
    layer_bits: options.LayerBits = None,
    group_size: options.GroupSize = None,
    dtype: options.Dtype = "float32",
    revision: options.Revision = None,
) -> None:
    """Show what each rank would hold and how each block is split, from the model's config alone."""
    parts, widths = options.parse_shares(shares, ranks), options.parse_widths(bits, group_size, layer_bits, None)
    from anyshard.models.io.folder import ModelFolder
    from anyshard.models.summary import summarize

    with display.plain_warnings(display.console(stderr=True)):
        summary = summarize(ModelFolder(model, revision), parts, widths, dtype, reads_weights=False)
    display.print_summaries(display.console(), summary.ranks)
    # For a plain model the blocks are a remark, and scripts can go on reading a single table.
    out = display.console(stderr=summary.is_plain)
    out.print()
    display.print_blocks(out, summary)
