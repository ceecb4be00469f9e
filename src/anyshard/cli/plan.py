"""anyshard plan"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from anyshard.cli import display, flags, startup
from anyshard.engine.settings import Settings
from anyshard.system.resources import usable_threads

if TYPE_CHECKING:
    from anyshard.convert.opened_model import Outline
    from anyshard.planning.arrangement import Arrangement
    from anyshard.planning.choosing import Planner
    from anyshard.planning.hardware import Hardware
    from anyshard.planning.sizes import ModelSizes
    from anyshard.planning.workload import Workload
    from anyshard.transport.groups import RankGroup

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
    method: flags.Method = None,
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
        method=method,
        group_size=group_size,
        dtype=dtype,
        cache_size=cache_size,
        cache_bits=cache_bits,
        revision=revision,
    )
    world = startup.join_ranks(settings)
    from anyshard.engine.ranks import split_request
    from anyshard.planning.choosing import Planner

    with display.plain_warnings(display.console(stderr=True)):
        outline, sizes = _read_config(settings)
        planner = Planner(sizes, split_request(settings))
        if find_hardware or settings.finds_shares or split == "auto" or world.size > 1:
            _print_choice(planner, find_hardware or partial(_measured, settings, world))
            return
        arrangement = planner.as_given(planner.splits(hosts=1)[0], [range(len(settings.shares))])
        _print_ranks(planner, arrangement, len(settings.shares), with_layers=split == "layers")
        if split != "layers":
            _print_blocks(outline, settings.shares)


def _read_config(settings: Settings) -> tuple["Outline", "ModelSizes"]:
    from anyshard.backends.skeleton_sizes import SkeletonSizes
    from anyshard.convert.formats.opening import find_model, skeleton_of
    from anyshard.convert.opened_model import outline_of
    from anyshard.models.describing import native_spec
    from anyshard.planning.sizes import SpecSizes
    from anyshard.spec.components import Unsupported

    folder = find_model(settings.model, settings.revision)
    outline = outline_of(folder, skeleton_of(folder, settings.dtype, reads_weights=False), settings.widths)
    try:
        return outline, SpecSizes(native_spec(*outline))
    except Unsupported:
        return outline, SkeletonSizes(outline)


def _print_ranks(planner: "Planner", arrangement: "Arrangement", ranks: int, with_layers: bool) -> None:
    from anyshard.planning.sizes import summarize_ranks

    summaries = summarize_ranks(planner.sizes, arrangement, ranks)
    display.print_summaries(display.console(), summaries, with_layers=with_layers)


def _print_blocks(outline: "Outline", shares: list[float]) -> None:
    from anyshard.hf.summary import summarize

    summary = summarize(outline, shares)
    # For a plain model the blocks are a remark, and scripts can go on reading a single table.
    out = display.console(stderr=summary.is_plain)
    out.print()
    display.print_blocks(out, summary)


def _print_choice(planner: "Planner", find_hardware: Callable[["Workload"], "Hardware"]) -> None:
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
    _print_ranks(planner, best.arrangement, len(hardware.speeds), with_layers=len(best.arrangement) > 1)
    if shortage := planner.shortage(best, hardware):
        raise ValueError(shortage)


def _described(hosts: list[str], latency: str, bandwidth: str) -> tuple[int, Callable[["Workload"], "Hardware"]]:
    from anyshard.cli import described_hosts

    descriptions, link = list(map(described_hosts.parse_host, hosts)), described_hosts.parse_link(latency, bandwidth)

    def describe(workload: "Workload") -> "Hardware":
        from anyshard.planning.measuring import measure
        from anyshard.transport.groups import SingleProcess

        here = partial(measure, workload, SingleProcess(), usable_threads())
        return described_hosts.described_hardware(descriptions, link, lambda: here().hosts[0])

    return described_hosts.count_hosts(descriptions), describe


def _measured(settings: Settings, world: "RankGroup", workload: "Workload") -> "Hardware":
    from anyshard.distributed import context_of, init
    from anyshard.distributed.launch import Workers
    from anyshard.distributed.mesh_group import MeshGroup
    from anyshard.planning.measuring import measure

    if len(settings.shares) == world.size:
        return measure(workload, world, usable_threads())
    with Workers(len(settings.shares), cores=settings.cores) as workers:
        return workers.run(lambda: measure(workload, MeshGroup(context_of(init())), usable_threads()))[0]
