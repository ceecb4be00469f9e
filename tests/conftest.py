import os
from unittest import mock

import pytest
from hypothesis import settings

from anyshard.comm.launch import Workers

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def on_ranks():
    """`on_ranks(count, fn, *args)` runs a function on a pool of real processes that tests share."""
    pools = {}

    def run(count, fn, *args, timeout=200, shared_memory=True):
        key = count, shared_memory
        if key not in pools:
            with mock.patch.dict(os.environ, ANYSHARD_SHARED_MEMORY=str(int(shared_memory))):
                pools[key] = Workers(count)
        try:
            return pools[key].run(fn, *args, timeout=timeout)
        except BaseException:
            pools.pop(key).close()
            raise

    yield run
    for pool in pools.values():
        pool.close()
