"""Every test that takes `team` runs on each device and executor, over 1, 2 and 3 daemons and
by both transports."""

import functools

import pytest

from harness.cluster import UCX, Topology
from harness.gpu import ucx_takes_gpus
from harness.targets import TARGETS

TOPOLOGIES = {
    "1node": Topology(),
    "2nodes": Topology(2),
    "3nodes": Topology(3, UCX),
    "2direct": Topology(2, (*UCX, "--gpu-path", "direct")),
}


def pytest_collection_modifyitems(items):
    """The direct path is for GPUs. A third daemon on the same GPU would only add time slices."""

    def applies(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        on_gpu = parameters.get("target", "cpu").startswith("cuda")
        if parameters.get("topology") == "2direct" and item.get_closest_marker("host_path"):
            return False
        return parameters.get("topology") != ("3nodes" if on_gpu else "2direct")

    items[:] = filter(applies, items)


@pytest.fixture(params=TARGETS)
def target(request):
    return request.param


@pytest.fixture(params=TOPOLOGIES)
def topology(request):
    if request.param == "2direct" and not ucx_takes_gpus():
        pytest.skip("the direct path needs UCX 1.19 or later, with CUDA")
    return TOPOLOGIES[request.param]


@pytest.fixture
def team(pool, target, topology):
    """Makes a team of ranks on the target: 4, unless given a number."""
    pool.topology = topology
    return functools.partial(pool.team, target)


@pytest.fixture
def may_kill():
    """Marks the test `without_mps`: killing a client of that can take down all the others."""
