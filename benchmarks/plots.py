"""Draws the plots from the tables in docs/benchmarks.md, so that the two cannot differ."""

import re

import matplotlib.pyplot as plt
from matplotlib.ticker import LogLocator

from benchmarks import page

COLOURS = {"anyshard": "tab:blue", "llama.cpp": "tab:orange", "OpenVINO": "tab:gray"}
PROMPTS = {"256": "One prompt\nof 256 tokens", "7900": "One prompt\nof 7,900", "32 x 128": "32 prompts\nof 128"}
# For each series: the rows that it has, and how it is drawn.
QUALITY_SERIES = {
    "llama.cpp": (r"llama.*", "s", "tab:orange"),
    "--bits": (r"`--bits(?!.*calibrate).*", "o-", "tab:blue"),
    "--bits --calibrate": (r"`--bits.*calibrate`", "o-", "tab:green"),
    "--size": (r"`--size \S*", "^", "tab:blue"),
    "--size --calibrate": (r"`--size.*calibrate`", "^", "tab:green"),
}


def generation() -> None:
    """A row of plots for each machine and length of prompt."""
    tables = page.tables("generate")
    settings = [(kernel, length) for kernel in tables for length in PROMPTS]
    jobs = [(size, phase) for size in ("1.7B", "135M") for phase in ("decoding", "prompt")]
    figure, axes = plt.subplots(len(settings), 4, figsize=(9, 0.5 + 1.15 * len(settings)), layout="constrained")
    for (kernel, length), plots in zip(settings, axes):
        plots[0].set_ylabel(f"{PROMPTS[length]}\n({kernel})", fontsize=9, rotation=0, ha="right", va="center")
        by_job = {row["Tokens per second"]: row for row in tables[kernel]}
        for (size, phase), plot in zip(jobs, plots):
            row = by_job[f"{size}, {phase} at {length}"]
            rates = {name: float(row[name].split()[0]) for name in COLOURS if row.get(name)}
            bars = plot.barh([*rates], [*rates.values()], color=[COLOURS[name] for name in rates])
            plot.bar_label(bars, [f"{rate:.1f}" if rate < 100 else f"{rate:.0f}" for rate in rates.values()], padding=3)
            plot.set(xlim=(0, 1.35 * max(rates.values())), xticks=[], ylim=(2.6, -0.6))
            plot.set_title(f"{size}, {phase}", fontsize=10, loc="left")
            plot.tick_params(left=False, labelleft=plot is plots[0])
            plot.spines[["top", "right", "bottom"]].set_visible(False)
    figure.align_ylabels()
    figure.suptitle("Tokens per second on 2 cores: SmolLM2 at 4 bits", fontsize=11)
    figure.savefig(page.DOCS / "generation.png", dpi=100)


def quality() -> None:
    tables = page.tables("quality")
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.8), layout="constrained")
    for plot, (variant, title) in zip(axes, {"135M": "SmolLM2-135M", "1700M": "SmolLM2-1.7B"}.items()):
        rows = [row for name, table in tables.items() if name.startswith(variant) for row in table]
        points = {row["Quantized with"]: (float(row["MB"]), float(row["KL"])) for row in rows}
        for label, (pattern, style, colour) in QUALITY_SERIES.items():
            if series := sorted(point for name, point in points.items() if re.fullmatch(pattern, name)):
                plot.semilogy(*zip(*series), style, color=colour, label=label, markersize=5)
        for name, point in points.items():
            if name.startswith("llama.cpp"):
                plot.annotate(name.split()[1], point, (5, 4), textcoords="offset points", fontsize=8)
        plot.set(title=title, xlabel="MB of weights", ylabel="KL divergence from float32 (lower is better)")
        plot.margins(0.22, 0.12)
        plot.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        plot.yaxis.set_major_formatter("{x:g}")
        plot.minorticks_off()
        plot.grid(alpha=0.3)
    axes[0].legend(fontsize=8, loc="lower left")
    figure.savefig(page.DOCS / "quality.png", dpi=100)


def draw() -> None:
    generation()
    quality()
