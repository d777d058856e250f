"""Eight rank processes serve every test here, and keep their process groups and buffers."""

from functools import partial
from pathlib import Path

import pytest
from facade_tools import enter, use

from harness.forked import ForkServer
from harness.pool import Pool

HERE = Path(__file__).parent
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
START_TIMEOUT = 120  # On a GPU host, each rank imports torch for itself.
# Importing torch takes seconds. The harness's own server stays without it, so its ranks stay small.
WITH_TORCH = ForkServer("expertd.deep_ep")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == HERE:  # Or each of xdist's workers would start its own ranks.
            item.add_marker(pytest.mark.xdist_group("facade"))


class Processes:
    def __init__(self, folders):
        self._pool, self._folders, self._team = Pool(WITH_TORCH), folders, None

    def start(self, count, nodes=1, flags=()):
        """New ranks in a gloo group on loopback, and their daemons."""
        daemon = self._pool.daemon(*flags, nodes=nodes)
        self._team = self._pool.team("cpu-daemon", count, daemon, fresh=True)
        self._team.pool = self._pool
        store = str(self._folders.mktemp("facade") / "store")
        self._team.run(partial(enter, count, store), START_TIMEOUT)
        return self._team

    def first(self, count, device):
        """The first ranks of the eight, which are replaced if a test left any of them stuck."""
        if self._team and any(worker.calls for worker in self._team.workers.values()):
            self._pool.end_test()
            self._team = None
        team = (self._team or self.start(8)).only(*range(count))
        team.run(partial(use, count, device))
        return team

    def close(self):
        self._pool.end_test()
        self._pool.close()


@pytest.fixture(scope="session")
def lasting(tmp_path_factory):
    processes = Processes(tmp_path_factory)
    yield processes
    processes.close()


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(params=[2, 4, 8])
def ranks(request, lasting, device):
    return lasting.first(request.param, device)


@pytest.fixture
def two(lasting, device):
    return lasting.first(2, device)


@pytest.fixture
def new_ranks(tmp_path_factory):
    """Starts ranks for this test alone, which it may kill."""
    processes = Processes(tmp_path_factory)

    def start(count, device, **options):
        team = processes.start(count, **options)
        team.run(partial(use, count, device))
        return team

    yield start
    processes.close()
