"""anyshard plan"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated

import torch
import typer

from anyshard.cli import display, flags, startup
from anyshard.distributed import context_of, init
from anyshard.distributed.launch import Workers
from anyshard.engine.settings import Settings
from anyshard.system.resources import usable_threads

if TYPE_CHECKING:
    from anyshard.hf.summary import Outline
    from anyshard.planning.choosing import Planner
    from anyshard.planning.hardware import Hardware
    from anyshard.planning.workload import Workload

Hosts = Annotated[
    list[str] | None,
    typer.Option(
        "--host",
        metavar="here|FIELDS",
        help="Plan for such a host, in place of running ranks. It may be repeated. The fields are those of "
        "count=2,memory=16GB,read=20GB/s,compute=300G, and any that is left out is as on this machine.",
    ),
]
Latency = Annotated[str | None, typer.Option(help="With --host: one way between two hosts.  [default: 0.2ms]")]
Bandwidth = Annotated[str | None, typer.Option(help="With --host: of each host's link.  [default: 1Gbit]")]
Split = Annotated[
    str | None, typer.Option(metavar="auto|tensor|layers", help='As for generate. Given "auto", it measures the ranks.')
]


def plan(
    model: flags.Model,
    ranks: flags.Ranks = None,
    shares: flags.Shares = None,
    split: Split = None,
    bits: flags.Bits = None,
    layer_bits: flags.LayerBits = None,
    group_size: flags.GroupSize = None,
    dtype: flags.Dtype = "float32",
    cache_size: flags.CacheSize = "4GB",
    cache_bits: flags.CacheBits = 16,
    hosts: Hosts = None,
    latency: Latency = None,
    bandwidth: Bandwidth = None,
    revision: flags.Revision = None,
) -> None:
    """Show what each rank would hold, from the model's config alone. With "auto" or --host, also the speed."""
    find_hardware = None
    if hosts:
        if ranks is not None or startup.torchrun_ranks():
            raise ValueError("--host describes hosts of one rank each, so it goes with neither --ranks nor torchrun")
        count, find_hardware = _described(hosts, latency or "0.2ms", bandwidth or "1Gbit")
        ranks, shares = str(count), shares or "auto"
    elif latency or bandwidth:
        raise ValueError("--latency and --bandwidth describe the links between the hosts of --host")
    settings = startup.model_flags(
        model=model,
        ranks=ranks,
        shares=shares,
        split=split or "auto",
        bits=bits,
        layer_bits=layer_bits,
        group_size=group_size,
        dtype=dtype,
        cache_size=cache_size,
        cache_bits=cache_bits,
        revision=revision,
    )
    from anyshard.hf.summary import outline_of
    from anyshard.planning.choosing import Planner

    torch.set_num_threads(usable_threads())
    with display.plain_warnings(display.console(stderr=True)):
        outline = outline_of(settings.folder, settings.widths, dtype, reads_weights=False)
        planner = Planner(*outline, settings.wish)
        if find_hardware or settings.finds_shares or split == "auto" or (startup.torchrun_ranks() or 1) > 1:
            _print_choice(outline, planner, find_hardware or partial(_measured, settings))
        elif split == "layers":
            planner.splits(hosts=1)  # which raises if the model's layers do not allow it
            arrangement = planner.as_given("layers", [range(len(settings.shares))])
            summaries = startup.summarize_ranks(outline, arrangement, len(settings.shares))
            display.print_summaries(display.console(), summaries, with_layers=True)
        else:
            _print_split_by_tensors(outline, settings.shares)


def _print_split_by_tensors(outline: "Outline", shares: list[float]) -> None:
    from anyshard.hf.summary import summarize

    summary = summarize(outline, shares)
    display.print_summaries(display.console(), summary.ranks)
    # For a plain model the blocks are a remark, and scripts can go on reading a single table.
    out = display.console(stderr=summary.is_plain)
    out.print()
    display.print_blocks(out, summary)


def _print_choice(outline: "Outline", planner: "Planner", find_hardware: Callable[["Workload"], "Hardware"]) -> None:
    from anyshard.planning.search import best_of

    planner.splits(hosts=1)  # which refuses a split that the model does not allow, before anything is measured
    hardware = find_hardware(planner.workload)
    if not startup.is_first_rank():
        return
    choices = {f"by {split}": choice for split, choice in planner.choices(hardware).items()}
    best = best_of(list(choices.values()))
    if len(hardware.hosts) > 1:
        choices["first host alone"] = planner.first_host_alone(hardware)
    out = display.console()
    display.print_hardware(out, hardware)
    out.print()
    display.print_choices(out, choices, best)
    out.print()
    summaries = startup.summarize_ranks(outline, best.arrangement, len(hardware.speeds))
    display.print_summaries(out, summaries, with_layers=len(best.arrangement) > 1)
    if shortage := planner.shortage(best, hardware):
        raise ValueError(shortage)


def _described(hosts: list[str], latency: str, bandwidth: str) -> tuple[int, Callable[["Workload"], "Hardware"]]:
    from anyshard.cli import described_hosts

    descriptions, link = list(map(described_hosts.parse_host, hosts)), described_hosts.parse_link(latency, bandwidth)

    def describe(workload: "Workload") -> "Hardware":
        from anyshard.planning.measuring import measure

        return described_hosts.described_hardware(descriptions, link, lambda: measure(workload, None).hosts[0])

    return described_hosts.count_hosts(descriptions), describe


def _measured(settings: Settings, workload: "Workload") -> "Hardware":
    from anyshard.planning.measuring import measure

    if len(settings.shares) == 1:
        return measure(workload, None)
    if startup.torchrun_ranks():
        return measure(workload, startup.join_ranks(settings))
    with Workers(len(settings.shares), cores=settings.cores) as workers:
        return workers.run(lambda: measure(workload, context_of(init())))[0]
