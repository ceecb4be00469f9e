import functools
import gc
import os
import shutil
import signal
import tempfile
from unittest import mock

import pytest
from hypothesis import settings

from anyshard.distributed.launch import Workers
from tests.decoder.models import save_variant
from tests.native import builds

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Every process of the run converts models into this folder, and none into the user's.
_CACHE = os.environ["ANYSHARD_CACHE"] = tempfile.mkdtemp(prefix="anyshard-cache-")
_pools = {}
# At Python's default of 700, a quarter of the time of importing transformers goes to looking for garbage.
_GC_THRESHOLD = 50_000
gc.set_threshold(_GC_THRESHOLD)
# A background job ignores Ctrl-C, and so would every process that its tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)


def _close_pools():
    while _pools:
        _pools.popitem()[1].close()
    gc.collect()


@pytest.fixture
def on_ranks(request):
    """`on_ranks(count, fn, *args)` runs a function on a pool of real processes that tests share."""
    # A process that has held a real model keeps gigabytes, so its pool is not kept.
    is_large = request.node.get_closest_marker("hub") is not None

    def run(count, fn, *args, timeout=250, shared_memory=True):
        key = count, shared_memory
        if key not in _pools:
            with mock.patch.dict(os.environ, ANYSHARD_SHARED_MEMORY=str(int(shared_memory))):
                _pools[key] = Workers(count)
            _pools[key].run(gc.set_threshold, _GC_THRESHOLD, timeout=timeout)
        try:
            return _pools[key].run(fn, *args, timeout=timeout)
        except BaseException:
            _pools.pop(key).close()
            raise
        finally:
            if is_large and key in _pools:
                _pools.pop(key).close()
                gc.collect()

    return run


def pytest_collection_modifyitems(items):
    """Last come the tests that cost a pool, and then those that wait for a build."""
    items.sort(key=lambda item: [item.get_closest_marker(name) is not None for name in ("build", "hub")])


def pytest_runtestloop(session):
    for item in () if session.config.option.collectonly else session.items:
        for mark in item.iter_markers("build"):
            builds.start(*mark.args)


def pytest_runtest_setup(item):
    if item.get_closest_marker("hub") and item.get_closest_marker("slow"):
        _close_pools()  # the larger real models need their memory


def pytest_sessionfinish():
    builds.stop()
    _close_pools()
    shutil.rmtree(_CACHE, ignore_errors=True)


@pytest.fixture(scope="session")
def variant(tmp_path_factory):
    """`variant(name)` is the folder of a tiny model that the native decoder covers."""
    return functools.cache(lambda name: save_variant(name, tmp_path_factory.mktemp(name)))
