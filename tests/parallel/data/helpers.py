import functools

import torch
from torch.testing import assert_close

import anyshard as ash
from tests.tiny import whole


def pair(make, **options):
    """A model that starts differently on each rank, and one process's copy of the first rank's."""
    mesh = ash.init()
    torch.manual_seed(mesh.get_rank())
    model = ash.DataParallel(make(), mesh, **options)
    torch.manual_seed(0)
    return model, make(), mesh.get_rank()


@functools.cache
def own_mesh():
    """A mesh of this rank alone."""
    return ash.init((ash.init().size(), 1), names=("all", "own"))["own"]


def assert_same_gradients(model, dense, **tolerance):
    assert_close(*([whole(p.grad) for p in each.parameters()] for each in (model, dense)), **tolerance)


def wholes(state):
    return {key: wholes(value) if isinstance(value, dict) else whole(value) for key, value in state.items()}
