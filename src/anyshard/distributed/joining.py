"""Starts or joins the process group, and makes meshes over it."""

import atexit
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from math import prod

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import anyshard._torch as _torch
from anyshard.distributed import gpus, restarts
from anyshard.distributed.context import MeshContext, context_of
from anyshard.distributed.reaching import choose_interface, require_reachable
from anyshard.system import environment
from anyshard.transport.groups import SingleProcess

_GLOO_AND_NCCL = "cpu:gloo,cuda:nccl"
_meshes: dict[object, DeviceMesh] = {}


def init(
    shape: Sequence[int] | None = None, *, names: Sequence[str] | None = None, device: str | torch.device = "cpu"
) -> DeviceMesh:
    """A mesh of all ranks: those of `launch` or torchrun, of a live process group, or this process alone.

    By default it has one axis. Each rank's current GPU becomes that of its local rank, unless it has used CUDA
    already. A device with an index, such as "cuda:1", is that GPU.
    """
    device, _, index = str(device).partition(":")
    gpus.default_to_own_gpu()
    if not dist.is_initialized():
        if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            _join_job()
        else:
            join_locally(dist.HashStore(), 0, 1)
    world = dist.get_world_size()
    shape = (world,) if shape is None else tuple(shape)
    if not shape or min(shape) < 1 or prod(shape) != world:
        raise ValueError(f"a mesh of shape {shape} does not fit the {world} running rank(s)")
    if names is not None and len(set(names)) != len(shape):
        raise ValueError(f"a mesh of shape {shape} needs {len(shape)} different names, not {names}")
    served = _devices_served()
    if device not in served:
        raise ValueError(f"the process group has no back end for {device!r}: pass device={served[0]!r}")
    if device == "cuda" and not torch.cuda.is_available():
        raise RuntimeError('device="cuda" needs a GPU, and torch sees none')
    if device == "cuda":
        torch.cuda.init()  # or the mesh would pick a GPU itself
        if index:
            torch.cuda.set_device(f"cuda:{index}")
    key = (dist.group.WORLD, shape, names and tuple(names), device)
    if key not in _meshes:
        if device == "cuda" and dist.get_backend_config() == _GLOO_AND_NCCL:
            gpus.require_one_each(context_of(init()))
        mesh = init_device_mesh(device, shape, mesh_dim_names=tuple(names) if names else None)
        if len(shape) > 1:  # each axis then has a new process group
            for group in mesh.get_all_groups():
                _torch.set_timeout(group, _timeout())
        # Also a barrier: gloo fails if one rank leaves while another is still connecting.
        context_of(mesh).require_same("the mesh", [shape, names, device])
        _meshes[key] = mesh
    return _meshes[key]


def _join_job() -> None:
    """Starts the process group that the environment describes, as torchrun sets it."""
    store, rank, world = next(dist.rendezvous("env://", timeout=_timeout()))
    store.set_timeout(_timeout())
    # Even with --max-restarts 0, torchrun starts the ranks again when a host joins.
    store = restarts.store_of_attempt(store, rank, world)
    is_on_one_host = os.environ.get("LOCAL_WORLD_SIZE") == str(world)  # other launchers may not say
    if not is_on_one_host:
        choose_interface(store, rank, world, os.environ["MASTER_ADDR"])
        require_reachable(store, rank, world)
    dist.init_process_group(_backend(), store=store, rank=rank, world_size=world, timeout=_timeout())
    atexit.register(shut_down)
    if restarts.restarts_on_failure() and not is_on_one_host:
        restarts.end_when_a_host_is_lost(context_of(init()))


def world_context() -> MeshContext | SingleProcess:
    """Returns a context over all running ranks. If there is no process group, it does not start one."""
    if not dist.is_initialized():
        return SingleProcess()
    devices = _devices_served()
    return context_of(init(device="cpu" if "cpu" in devices else devices[0]))


def spare_world_context() -> MeshContext | SingleProcess:
    """The same ranks in a process group of their own, for a thread that works beside the main one. All call it."""
    if not dist.is_initialized():
        return SingleProcess()
    key = (dist.group.WORLD, "spare")
    if key not in _meshes:
        _meshes[key] = DeviceMesh.from_group(dist.new_group(timeout=_timeout(), backend="gloo"), "cpu")
        context_of(_meshes[key]).all_gather_json(None)  # which connects them, while threads can still be started
    return context_of(_meshes[key])


def subcontext(context: MeshContext, ranks: Sequence[int]) -> MeshContext | None:
    """A context over some ranks of a job, or None for a rank that is not among them. All the job's ranks call it."""
    if len(ranks) == context.size:
        return context
    group = dist.new_group(list(ranks), timeout=_timeout())
    return context_of(DeviceMesh.from_group(group, "cpu")) if context.rank in ranks else None


def _devices_served() -> list[str]:
    """Returns the device types that have a back end. A group that the user started may have NCCL alone."""
    return [pair.partition(":")[0] for pair in dist.get_backend_config().split(",")]


def _timeout() -> timedelta:
    return timedelta(seconds=environment.timeout_seconds())


def _backend() -> str:
    return _GLOO_AND_NCCL if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"


def join_locally(store: dist.Store, rank: int, world: int) -> None:
    """Starts the process group for ranks that are all on this host, without opening a port to other hosts."""
    with _on_loopback():
        dist.init_process_group(_backend(), store=store, rank=rank, world_size=world, timeout=_timeout())
    atexit.register(shut_down)


@contextmanager
def _on_loopback() -> Iterator[None]:
    before = {name: os.environ.get(name) for name in environment.loopback_environment()}
    os.environ.update(environment.loopback_environment())
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def shut_down() -> None:
    _meshes.clear()
    if dist.is_initialized():
        dist.destroy_process_group()
