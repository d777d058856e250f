"""How a GPU group's parcels cross the network, and what status says of that."""

import time

import pytest

from expertd._native import ON_FAILURE_MASK
from harness.cluster import UCX
from harness.gpu import ucx_takes_gpus
from harness.pool import until_met
from harness.rank import fails
from harness.reference import Shape

pytestmark = pytest.mark.gpu
REASONS = {"auto": "is reached by TCP", "host": "--gpu-path host", "direct": "--gpu-path direct"}


def need_the_direct_path():
    if not ucx_takes_gpus():
        pytest.skip("the direct path needs UCX 1.19 or later, with CUDA")


def rounds(me):
    for tokens in (1, 64):
        me.group.round(me.group.traffic(tokens=tokens, empty=0))


@pytest.mark.parametrize("paths", [("auto", "host"), ("direct", "auto")], ids="-".join)
def test_each_node_chooses_its_path_and_says_why(pool, paths):
    if "direct" in paths:
        need_the_direct_path()
    each = {node: {"flags": ("--gpu-path", path)} for node, path in enumerate(paths)}
    env = {"UCX_MODULES": "all"} if "direct" in paths else {}
    ranks = pool.team("cuda-inline", 2, pool.daemon(*UCX, nodes=2, each=each, env=env))
    ranks.join(Shape(2, hidden=7168)).run(rounds)
    for path, status in zip(paths, ranks.statuses(), strict=True):
        assert status["gpu_path"] == path.replace("auto", "host")
        assert REASONS[path] in status["gpu_path_reason"]


def test_a_direct_path_that_cannot_be_had_is_refused_with_the_reason(pool):
    def join(me):
        with fails("unsupported", "--gpu-path direct", "UCX"):
            me.join(Shape(2))

    cluster = pool.daemon(*UCX, "--gpu-path", "direct", nodes=2, env={"UCX_MODULES": "^cuda"})
    pool.team("cuda-inline", 2, cluster).run(join)


def test_the_direct_path_is_refused_under_the_mask_policy(pool):
    def join(me):
        with fails("unsupported", "--gpu-path direct", "on_failure mask"):
            me.join(Shape(2), on_failure=ON_FAILURE_MASK)

    pool.team("cuda-inline", 2, pool.daemon(*UCX, "--gpu-path", "direct", nodes=2)).run(join)


@pytest.mark.parametrize("other", ["auto", "host"])
def test_a_direct_path_to_a_node_whose_ucx_lacks_cuda_is_refused(pool, other):
    def join(me):
        with fails("unsupported", "--gpu-path direct", "node node-1 runs UCX without CUDA"):
            me.join(Shape(2))

    need_the_direct_path()
    each = {node: {"flags": ("--gpu-path", path)} for node, path in enumerate(("direct", other))}
    pool.team("cuda-inline", 2, pool.daemon(*UCX, nodes=2, each=each)).run(join)


@pytest.mark.without_mps  # Each process then has all the SMs in its turn, as on a GPU of its own.
def test_two_groups_finish_though_each_gpu_starts_another_first(pool):
    def cross(me):
        groups = [me.join(Shape(2), name=f"{me.name}-{each}") for each in "ab"]
        dispatches = [group.prepare(memory="ordinary")[0] for group in groups]
        for group in groups:
            group.round()
        first, second = dispatches[me.rank], dispatches[1 - me.rank]
        second.stream = me.device.other_stream
        first.run()
        time.sleep(1)  # Its blocks take their SMs.
        second.run().group.wait(second.stream)
        first.verify(), second.verify()

    pool.team("cuda-inline", 2, pool.daemon(nodes=2)).run(cross)


def test_a_probe_goes_from_one_gpus_memory_to_anothers(pool):
    need_the_direct_path()
    cluster = until_met(pool.daemon(*UCX, "--gpu-path", "direct", nodes=2))
    probe = cluster[0].ctl("probe", "--gpu-memory", "--messages", "20", "--timeout", "20s")
    assert probe.returncode == 0, probe.stdout
