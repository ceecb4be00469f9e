"""What a job needs so that torchrun can restart it on the hosts that are left."""

import atexit
import os
import secrets
import sys
import time

import torch.distributed as dist

from anyshard.distributed.context import MeshContext, interrupt_all
from anyshard.system import environment
from anyshard.transport.watch import Watch

_POLL_SECONDS = 0.01


def restarts_on_failure() -> bool:
    return int(os.environ.get("TORCHELASTIC_MAX_RESTARTS") or 0) > 0


def store_of_attempt(store: dist.Store, rank: int, world: int) -> dist.Store:
    """A part of the store that no earlier attempt has used, as torchrun's may outlive one.

    Each host counts its own restarts, so that number will not do. The first rank hands out a new name instead, in
    answer to calls that are numbered by the store.
    """
    if rank > 0:
        name = store.get(f"anyshard/answer {store.add('anyshard/calls', 1)}").decode()
        store.add(f"{name}/arrivals", 1)
        return dist.PrefixStore(name, store)
    name, answered = f"anyshard/attempt {secrets.token_hex(8)}", 0
    deadline = time.monotonic() + environment.timeout_seconds()
    while (arrivals := store.add(f"{name}/arrivals", 0)) < world - 1:
        if time.monotonic() > deadline:
            raise TimeoutError(f"only {arrivals + 1} of the job's {world} ranks have started")
        calls = store.add("anyshard/calls", 0)
        for call in range(answered + 1, calls + 1):
            store.set(f"anyshard/answer {call}", name)
        answered = calls
        time.sleep(_POLL_SECONDS)
    return dist.PrefixStore(name, store)


def end_when_a_host_is_lost(world: MeshContext) -> None:
    """torchrun restarts a job once one of its ranks has ended. Without this, they would wait for their timeout."""
    watch = Watch(world.groups[0])
    watch.on_loss(interrupt_all)
    atexit.register(_leave, watch)


def _leave(watch: Watch) -> None:
    error = getattr(sys, "last_value", None)
    watch.send_exit_reason(error)
    if error is not None and watch.loss is not None:
        # gloo would wait for the calls that the lost host will never answer.
        sys.stdout.flush()
        os._exit(1)
