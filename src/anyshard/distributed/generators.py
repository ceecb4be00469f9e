"""Controls torch's generators, so that ranks draw the same random numbers or different ones."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from anyshard._buffers import fingerprint
from anyshard.distributed.context import MeshContext
from anyshard.system.environment import draws_exactly


def default_generator(device: torch.device) -> torch.Generator:
    """Returns the generator that random ops on `device` use when they are given none."""
    if device.type in ("cpu", "meta"):
        return torch.default_generator
    module = torch.get_device_module(device)
    return module.default_generators[module.current_device() if device.index is None else device.index]


def generators_of(context: MeshContext) -> list[torch.Generator]:
    """The default generators that a rank's code may draw from: the CPU's, and that of its device."""
    return [default_generator(device) for device in dict.fromkeys([torch.device("cpu"), context.device])]


def adopt_first_state(generator: torch.Generator, context: MeshContext) -> None:
    """Sets every rank's generator to the first rank's."""
    state = generator.get_state().to(context.device)
    context.broadcast(state)
    generator.set_state(state.cpu())


@contextmanager
def first_ranks_state(generator: torch.Generator, context: MeshContext) -> Iterator[bool]:
    """Inside, every rank's generator has the first rank's state. It yields whether draws must be those of one process.

    A rank whose state was another gets that back, one draw further, since its other numbers are meant to differ.
    """
    own_state, is_exact = generator.get_state(), draws_exactly()
    marks = torch.tensor([fingerprint([own_state]), is_exact], device=context.device)
    extremes = torch.stack([marks, -marks])
    context.all_reduce(extremes, "max")
    states_differ, settings_differ = extremes.sum(0).tolist()
    if settings_differ:
        raise ValueError("the ranks disagree on ANYSHARD_EXACT_RANDOM")
    is_foreign = False
    if states_differ:
        adopt_first_state(generator, context)
        is_foreign = not generator.get_state().equal(own_state)
    try:
        yield is_exact
    finally:
        if is_foreign:
            draw_seed(generator.set_state(own_state))


def draw_seed(generator: torch.Generator) -> torch.Tensor:
    return torch.randint(1 << 62, (1,), generator=generator, device=generator.device)


@contextmanager
def reseeded(generator: torch.Generator, seed: int) -> Iterator[None]:
    """Seeds the generator for the block, and then restores its earlier state."""
    state = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(state)


@contextmanager
def own_numbers(context: MeshContext) -> Iterator[None]:
    """Inside, each rank draws other numbers. The generators advance by one draw, however much is drawn."""
    with ExitStack() as stack:
        for generator in generators_of(context):
            stack.enter_context(reseeded(generator, int(draw_seed(generator)) + context.rank))
        yield
