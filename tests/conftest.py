import pytest
from hypothesis import settings

from anyshard.comm.launch import Workers

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def on_ranks():
    """`on_ranks(count, fn, *args)` runs a function on a pool of real processes that tests share."""
    pools = {}

    def run(count, fn, *args, timeout=200):
        if count not in pools:
            pools[count] = Workers(count)
        try:
            return pools[count].run(fn, *args, timeout=timeout)
        except BaseException:
            pools.pop(count).close()
            raise

    yield run
    for pool in pools.values():
        pool.close()
