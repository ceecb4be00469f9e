"""The shared-memory channel and the network on their own. Their ranks are threads, so that sanitizers see them all."""

import itertools
import os
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from anyshard._native import Channel, Host, Network, Route
from tests.native.spoiled import freed, spoiled

OPTIONS = {"spins": False, "timeout_seconds": 60.0}


def channels(size):
    with tempfile.TemporaryFile() as file:
        file.truncate(Channel.file_bytes(size))
        return [Channel(os.dup(file.fileno()), rank=rank, size=size, **OPTIONS) for rank in range(size)]


def on_threads(size, work):
    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(work, range(size), channels(size)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int32, torch.int64])
@pytest.mark.parametrize("count", [0, 1, 4097, 200_001])
def test_sums(dtype, count):
    addends = torch.randint(9, (3, count)).to(dtype)

    def work(rank, channel):
        channel.all_reduce("sum", data := addends[rank].clone())
        return data

    assert all(found.equal(addends.sum(0, dtype=dtype)) for found in on_threads(3, work))


def test_uneven_and_empty_routes():
    counts = [[0, 5, 300_000], [0, 0, 0], [700_001, 1, 2]]  # from each rank, to each rank
    sent = [[torch.randint(256, (count,), dtype=torch.uint8) for count in row] for row in counts]

    def work(rank, channel):
        routes = [
            Route(start=sum(counts[rank][:peer]), sent=counts[rank][peer], received=counts[peer][rank])
            for peer in range(3)
        ]
        result = torch.empty(sum(row[rank] for row in counts), dtype=torch.uint8)
        channel.all_to_all("exchange", torch.cat(sent[rank]), result, routes)
        return result

    assert all(found.equal(torch.cat([row[rank] for row in sent])) for rank, found in enumerate(on_threads(3, work)))


def test_bad_buffers_and_routes_are_refused_and_the_channel_goes_on():
    (channel,), data, result = channels(1), torch.arange(8.0), torch.zeros(8)
    everything = [Route(start=0, sent=32, received=32)]
    for bad in spoiled(data):
        for tensors in ((bad, result), (data, bad)):
            with pytest.raises((TypeError, ValueError)):
                channel.all_to_all("", *tensors, everything)
    for bad in (freed(data), data.half(), data[::2]):
        with pytest.raises(ValueError, match="the tensor to sum"):
            channel.all_reduce("", bad)
    for start, sent, received in ((1, 32, 32), (0, 32, 33), (-1, 1, 1), (0, -1, -1), (2**63 - 1, 1, 1)):
        with pytest.raises(ValueError, match="a route"):
            channel.all_to_all("", data, result, [Route(start=start, sent=sent, received=received)])
    for routes in ([], everything * 2):
        with pytest.raises(ValueError, match="one route for each rank"):
            channel.all_to_all("", data, result, routes)
    channel.all_to_all("a long label" * 99, data, result, everything)
    assert result.equal(data)


@pytest.mark.parametrize(
    "data", [b"12345678", bytearray(b"12345678"), np.arange(4, dtype=">f2"), np.ones(1, [("Odd", "i8")])]
)
def test_any_buffer_can_be_sent(data):
    (channel,), (network,), everything = channels(1), networks([1]), [Route(start=0, sent=8, received=8)]
    for send in (
        lambda result: channel.all_to_all("", data, result, everything),
        lambda result: network.all_gather("", data, result, [8]),
    ):
        send(result := bytearray(8))
        assert result == bytes(data)
        for bad, problem in (bytes(8), "read-only"), (np.array([None]), "objects"), (np.zeros(1, "O,"), "objects"):
            with pytest.raises(ValueError, match=problem):
                send(bad)


def test_a_sum_needs_a_writable_and_aligned_buffer():
    (channel,) = channels(1)
    channel.all_reduce("", np.ones(3))
    for bad, problem in (np.frombuffer(bytes(8)), "read-only"), (np.frombuffer(bytearray(12), offset=4), "aligned"):
        with pytest.raises(ValueError, match=problem):
            channel.all_reduce("", bad)


@pytest.mark.parametrize(("rank", "size"), [(1, 1), (-1, 1), (0, 0), (0, 2), (0, Channel.MAX_RANKS + 1)])
def test_a_channel_must_fit_its_file(rank, size):
    with tempfile.TemporaryFile() as file, pytest.raises(ValueError, match="channel"):
        file.truncate(Channel.file_bytes(1))
        Channel(file.fileno(), rank=rank, size=size, **OPTIONS)


def networks(ranks_of_hosts):
    """One for each rank."""
    ends = {pair: socket.socketpair() for pair in itertools.combinations(range(len(ranks_of_hosts)), 2)}
    made = []
    for own, size in enumerate(ranks_of_hosts):
        descriptors = {sum(pair) - own: both[pair.index(own)].fileno() for pair, both in ends.items() if own in pair}
        for local_rank, channel in enumerate(channels(size) if size > 1 else [None]):
            hosts = [
                Host(name=f"host {index}", ranks=ranks, socket=descriptors.get(index, -1) if local_rank == 0 else -1)
                for index, ranks in enumerate(ranks_of_hosts)
            ]
            made.append(Network(channel, rank=len(made), hosts=hosts, **OPTIONS))
    for end in itertools.chain(*ends.values()):
        end.close()
    return made


@pytest.mark.parametrize("counts", [(0, 0, 0, 0, 0), (1, 0, 7, 0, 2), (900_001, 3, 0, 700_000, 1_000_000)])
def test_a_gather_across_hosts(counts):
    parts = [torch.randint(256, (count,), dtype=torch.uint8) for count in counts]

    def work(part, network):
        network.all_gather("gather", part, result := torch.empty(sum(counts), dtype=torch.uint8), counts)
        return result

    with ThreadPoolExecutor(5) as threads:
        assert all(found.equal(torch.cat(parts)) for found in threads.map(work, parts, networks([2, 1, 2])))


def test_a_network_refuses_bad_counts_and_names_a_host_that_is_gone():
    (network, other), data, result = networks([1, 1]), torch.zeros(2), torch.zeros(4)
    for counts in [], [8], [4, 8], [8, 9], [8, -1], [8, 2**63 - 1]:
        with pytest.raises(ValueError, match="count"):
            network.all_gather("", data, result, counts)
    del other
    with pytest.raises(RuntimeError, match="host 1"):
        network.all_gather("", data, result, [8, 8])


@pytest.mark.parametrize(("rank", "sizes"), [(0, []), (2, [1, 1]), (-1, [1]), (0, [0, 1]), (0, [2]), (0, [1, 1])])
def test_a_network_must_fit_its_hosts(rank, sizes):
    with pytest.raises(ValueError, match="rank"):
        Network(None, rank=rank, hosts=[Host(name="", ranks=size, socket=-1) for size in sizes], **OPTIONS)
