"""Which GPU a rank takes, with stand-ins for CUDA's functions."""

import os
from unittest import mock

import pytest
import torch

import anyshard as ash
from anyshard.distributed import context_of, gpus


def on_two_gpus():
    mesh = ash.init()
    cuda = {"device_count": lambda: 2, "current_device": gpus.own_gpu}
    cuda["get_device_properties"] = lambda index: mock.Mock(uuid=f"GPU-{index}")
    with mock.patch.multiple(torch.cuda, **cuda), mock.patch.dict(os.environ, LOCAL_RANK=str(mesh.get_rank())):
        if mesh.size() == 2:
            gpus.require_one_each(context_of(mesh))
        else:
            with pytest.raises(RuntimeError, match="ranks 0 and 2 are on the same GPU, of the 2"):
                gpus.require_one_each(context_of(mesh))
        return gpus.own_gpu()


def test_each_rank_has_its_own_or_all_raise(on_ranks):
    assert on_ranks(2, on_two_gpus) == [0, 1]
    assert on_ranks(3, on_two_gpus) == [0, 1, 0]
