"""Tests whose body runs on every rank."""

import functools
import inspect
import os
from contextlib import contextmanager
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import anyshard as ash


def on(*counts, slow=(), both_transports=False):
    """Runs the test on pools of these sizes, and as a slow test on those of `slow`.

    It may take parameters and fixtures that can be pickled.
    """
    pools = []
    for count in (*counts, *slow):
        marks = [pytest.mark.slow] if count in slow else []
        pools.append(pytest.param((count, True), id=str(count), marks=marks))
        if both_transports and count > 1:
            pools.append(pytest.param((count, False), id=f"{count}-gloo", marks=marks))

    def decorate(body):
        @functools.wraps(body)
        def test(on_ranks, pool, **kwargs):
            on_ranks(pool[0], functools.partial(body, **kwargs), shared_memory=pool[1])

        extra = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in ("on_ranks", "pool")]
        test.__signature__ = inspect.Signature([*extra, *inspect.signature(body).parameters.values()])
        return pytest.mark.parametrize("pool", pools)(test)

    return decorate


def spare_mesh():
    """A mesh of all ranks on a new process group, for a test that leaves it unusable."""
    mesh = DeviceMesh.from_group(dist.new_group(), "cpu")
    ash.all_reduce(torch.zeros(()), mesh)
    return mesh


def mesh_on_hosts(hosts, sockets=True):
    """A spare mesh whose ranks take themselves to be on these hosts, of which the string has a letter for each rank."""
    with (
        mock.patch("anyshard.transport.hosts._host", return_value=hosts[dist.get_rank()]),
        mock.patch.dict(os.environ, ANYSHARD_SOCKETS=str(int(sockets))),
    ):
        return spare_mesh()


def saved_for_all(model, folder):
    """Every rank calls this with the same transformers or peft model. The folder is complete when it returns."""
    if dist.get_rank() == 0:
        model.save_pretrained(folder)
    ash.all_reduce(torch.zeros(()), ash.init())
    return folder


@contextmanager
def started_ranks(load):
    """Gives an `LLM`, and the processes that it has started, by rank."""
    before = set(psutil.Process().children())
    with load() as llm:
        yield llm, {int(each.environ()["RANK"]): each for each in set(psutil.Process().children()) - before}
