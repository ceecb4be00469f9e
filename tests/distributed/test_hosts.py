"""Collectives and messages among ranks that are told that they are on several hosts."""

import os
import socket
import time
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from torch import nn

import anyshard as ash
from anyshard.distributed import context_of
from anyshard.distributed.board import Board
from anyshard.distributed.c10d import C10d
from anyshard.distributed.mesh_group import MeshGroup
from anyshard.transport import sockets
from tests.distributed.test_collectives import values
from tests.ranks import mesh_on_hosts, on


def group_on(hosts, sockets=True):
    return context_of(mesh_on_hosts(hosts, sockets)).groups[0]


@pytest.mark.parametrize("sockets", [True, False])
@pytest.mark.parametrize("hosts", ["aabc", "abbb", "abcd", "abaa"])
@on(4)
def test_every_collective_small_and_in_bulk(hosts, sockets):
    group = group_on(hosts, sockets)
    me, everyone = group.rank, range(4)
    assert (group.shared_memory is not None) == (hosts[me] in (hosts[me - 1 : me] + hosts[me + 1 : me + 2]))
    for counts in (5, 0, 2, 1), (0, 0, 0, 0), (0, 200_001, 3, 90_000):
        for dtype in torch.float32, torch.bfloat16, torch.int16:
            wholes = [values(rank, sum(counts), dtype) for rank in everyone]
            gathered = group.all_gather(values(me, counts[me], dtype), counts)
            assert gathered.equal(torch.cat([values(rank, counts[rank], dtype) for rank in everyone]))
            assert group.reduce_scatter(wholes[me], counts).equal(sum(wholes).split(counts)[me])
            exchanged = group.all_to_all(wholes[me], counts, [counts[me]] * 4)
            assert exchanged.equal(torch.cat([whole.split(counts)[me] for whole in wholes]))
            for source in everyone:
                group.broadcast(mine := wholes[me].clone(), source)
                assert mine.equal(wholes[source])
            group.all_reduce(mine := wholes[me].clone(), "max")
            assert mine.equal(torch.stack(wholes).amax(0))
        wait = group.start_sum(in_background := values(me, sum(counts), torch.float32))
        group.all_reduce(mine := values(me, sum(counts), torch.float32))
        wait()
        assert mine.equal(sum(values(rank, sum(counts), torch.float32) for rank in everyone))
        assert in_background.equal(mine)


@on(4)
def test_a_hosts_own_sum_of_half_floats_may_exceed_their_range():
    group = group_on("aabb")
    group.all_reduce(x := torch.full((300_000,), [6e4, 6e4, -6e4, -5e4][group.rank], dtype=torch.float16))
    assert (x == 60_000 - 49_984).all()


@on(3)
def test_small_messages_avoid_gloo_and_sum_in_rank_order():
    group, addends = group_on("aab"), torch.randn(3, 2000, generator=torch.Generator().manual_seed(0))
    with mock.patch.object(C10d, "_wait", side_effect=AssertionError):
        group.all_reduce(mine := addends[group.rank].clone())
    assert mine.equal(sum(addends))


@on(3)
def test_in_training_only_one_rank_of_a_host_sends_gradients_over_the_network():
    mesh = mesh_on_hosts("aab")
    torch.manual_seed(0)
    oracle, x = nn.Linear(600, 600), torch.randn(6, 600)
    model = ash.DataParallel(nn.Linear(600, 600), mesh)
    model.module.load_state_dict(oracle.state_dict())
    oracle(x).square().mean().backward()
    with mock.patch.object(C10d, "start_sum", autospec=True, side_effect=C10d.start_sum) as over_gloo:
        model(x.chunk(3)[mesh.get_rank()]).square().mean().backward()
    torch.testing.assert_close(model.module.weight.grad, oracle.weight.grad)
    assert over_gloo.called == (mesh.get_rank() != 1)


@on(2)
def test_calls_that_do_not_match_raise_on_both_hosts():
    group = group_on("ab")
    with pytest.raises(RuntimeError, match="do not match: rank . on the host|ended or gave up|lost the connection"):
        group.all_reduce(torch.ones(4 + group.rank))
    with pytest.raises(RuntimeError, match="out of step"):
        group.all_reduce(torch.ones(4))


@on(3)
def test_all_fall_back_to_gloo_if_one_cannot_connect():
    with ExitStack() as stack:
        if os.environ["RANK"] == "1":
            stack.enter_context(mock.patch("socket.create_connection", side_effect=ConnectionRefusedError))
        group = group_on("abc")
    group.all_reduce(x := torch.ones(3))
    assert x.tolist() == [3, 3, 3] and group.network is None


@on(2)
def test_strangers_are_turned_away_and_no_port_stays_open():
    group, listen, strangers, places = group_on("ab"), sockets.listen, [], []

    def listen_and_let_strangers_call(address):
        listener = listen(address)
        places.append(listener.getsockname())
        for words in b"", b"short", b"x" * 16, b"GET / HTTP/1.1\r\n\r\n" * 9:
            strangers.append(socket.create_connection(places[0], timeout=5))
            strangers[-1].sendall(words)
        return listener

    start = time.monotonic()
    with mock.patch.object(sockets, "listen", listen_and_let_strangers_call):
        ends = group.open_sockets([(0, 1), (1, 0)])
    assert time.monotonic() - start < 4
    ends[group.rank, 1 - group.rank].sendall(b"from a rank")
    assert ends[1 - group.rank, group.rank].recv(99) == b"from a rank"
    assert [stranger.recv(1) for stranger in strangers[:3]] == [b""] * 3
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(places[0])
    for end in (*strangers, *ends.values()):
        end.close()


@pytest.mark.parametrize("sockets", "10")
@on(3)
def test_a_ring_of_links_in_which_all_send_at_once(sockets):
    (group,) = (context := context_of(mesh_on_hosts("abb"))).groups
    with mock.patch.dict(os.environ, ANYSHARD_SOCKETS=sockets):
        senders, receivers = MeshGroup(context).open_links([(0, 1), (1, 2), (2, 0)])
    ((_, sender),), ((source, receiver),) = senders.items(), receivers.items()
    with pytest.raises(RuntimeError, match=f"rank {source} on the host .* sent nothing for 0.01 seconds"):
        receiver.receive(0.01)
    group.all_reduce(torch.ones(1))
    for length in 6_000_000, 1, 0:
        sender.send(bytes([group.rank]) * length)
    for length in 6_000_000, 1, 0:
        assert receiver.receive(60) == bytes([source]) * length


def test_a_store_that_has_been_cut_off_holds_up_no_wait():
    store = torch.distributed.HashStore()
    slow = mock.Mock(wraps=store, check=lambda keys: time.sleep(2) or store.check(keys))
    board, start = Board(lambda: slow, "topic"), time.monotonic()
    board.post("news")
    assert [board.read_new() for _ in range(5)] == [[]] * 5
    time.sleep(max(0, start + 2.5 - time.monotonic()))
    assert board.read_new() == ["news"]
