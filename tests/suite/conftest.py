"""Every test that takes `team` or `target` runs on each device and executor."""

import functools

import pytest

from harness.gpu import UNDER_MPS
from harness.pool import Pool
from harness.targets import TARGETS


@pytest.fixture(scope="session")
def session_pool():
    pool = Pool()
    yield pool
    pool.close()


@pytest.fixture
def pool(session_pool):
    yield session_pool
    session_pool.end_test()


@pytest.fixture(params=TARGETS)
def target(request):
    return request.param


@pytest.fixture
def team(pool, target):
    """Makes a team of ranks on the target: 4, unless given a number."""
    return functools.partial(pool.team, target)


@pytest.fixture
def may_kill():
    if UNDER_MPS:
        pytest.skip("killing a client of MPS can take down all the others")
