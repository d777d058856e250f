"""Every test that takes `nodes` runs on one daemon, and on two by each transport."""

import contextlib

import pytest

from harness.cluster import UCX, Cluster, Topology
from harness.pool import until_met

TOPOLOGIES = {"1node": Topology(), "2nodes": Topology(2), "2ucx": Topology(2, UCX)}


@pytest.fixture(params=TOPOLOGIES)
def nodes(request):
    """The clients' daemon comes first, and the servers' last."""
    with Cluster(TOPOLOGIES[request.param]) as cluster:
        yield until_met(cluster)


@pytest.fixture
def two_nodes():
    with Cluster(Topology(2)) as cluster:
        yield until_met(cluster)


@pytest.fixture
def keep():
    """Enters a context until the test ends. Ask for it after the daemons."""
    with contextlib.ExitStack() as stack:
        yield stack.enter_context
