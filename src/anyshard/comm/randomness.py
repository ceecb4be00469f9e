"""Controls torch's generators, so that ranks draw the same random numbers or different ones."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from anyshard.comm.context import MeshContext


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
