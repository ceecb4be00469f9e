"""Joining a job that the environment describes, with stand-ins for the network."""

import json
import os
import socket
from types import SimpleNamespace
from unittest import mock

import pytest
import torch.distributed as dist

from anyshard.distributed import joining, reaching


def join(store, **variables):
    """Returns the store that the process group would get, and whether the hosts were checked."""
    with (
        mock.patch.dict(os.environ, {"WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"} | variables, clear=True),
        mock.patch.object(dist, "rendezvous", return_value=iter([(store, 0, 1)])),
        mock.patch.object(dist, "init_process_group") as start,
        mock.patch.object(joining, "choose_interface"),
        mock.patch.object(joining, "require_reachable") as check,
        mock.patch("atexit.register"),
    ):
        joining._join_job()
    return start.call_args.kwargs["store"], check.called


def test_an_attempt_sees_no_keys_of_the_last_even_if_failures_cause_no_restarts():
    """torchrun keeps its store when a host joins, and does not count that as a restart."""
    store, variables = dist.HashStore(), {"LOCAL_WORLD_SIZE": "1", "TORCHELASTIC_MAX_RESTARTS": "0"}
    join(store, **variables)[0].set("address", "of the first attempt")
    assert not join(store, **variables)[0].check(["address"])


def test_the_hosts_are_checked_unless_the_launcher_says_that_there_is_one():
    assert join(dist.HashStore())[1] and not join(dist.HashStore(), LOCAL_WORLD_SIZE="1")[1]


@pytest.mark.parametrize(
    ("master", "other_rank", "expected"),
    [("192.0.2.2", "127.0.1.1", "wire"), ("own name", "192.0.2.2", "wire"), ("own name", "127.0.1.1", None)],
)
def test_a_host_whose_name_is_loopback_finds_its_interface(master, other_rank, expected):
    addresses = {"lo": "127.0.0.1", "docker": "198.51.100.1", "wire": "192.0.2.1"}
    interfaces = {name: [SimpleNamespace(family=socket.AF_INET, address=each)] for name, each in addresses.items()}
    routes, store = {"192.0.2.2": addresses["wire"], "own name": addresses["lo"]}, dist.HashStore()
    store.set("addresses/1", json.dumps(other_rank))
    with (
        mock.patch.dict(os.environ, clear=True),
        mock.patch("socket.gethostname", return_value="127.0.1.1"),
        mock.patch("psutil.net_if_addrs", return_value=interfaces),
        mock.patch.object(reaching, "_source_of_route_to", routes.__getitem__),
    ):
        reaching.choose_interface(store, 0, 2, master)
        assert os.environ.get("GLOO_SOCKET_IFNAME") == expected
