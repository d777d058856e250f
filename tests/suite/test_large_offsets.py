"""Arrays past 2^31 elements and 2^32 bytes."""

import re
from pathlib import Path

import pytest

from harness.large import LargeRound
from harness.reference import Shape
from harness.targets import LONG

NEEDED_GIB = 8


def available_gib():
    kib = re.search(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text()).group(1)
    limit = Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.exists() else "max"
    return min(int(kib) / 2**20, float("inf") if text == "max" else int(text) / 2**30)


@pytest.mark.xdist_group("memory")
def test_an_output_of_more_than_4_gib(team, target, topology):
    def body(me):
        # An unfolded combine doubles the memory again, which only a GPU is sure to have.
        group = me.join(Shape(2, 16, 8, 8192, 16400, depth=1, folded_only=int(not me.on_gpu)))
        large = LargeRound(group)
        assert large.received.bytes > 2**32 or me.rank == 1
        large.verify(unfolded=False)
        if me.on_gpu:
            large.verify(unfolded=True)

    if topology.nodes == 3 and not LONG:
        pytest.skip("set EXPERTD_TEST_LONG=1 to run it")
    if target == "cpu-daemon" and available_gib() < NEEDED_GIB:
        pytest.skip(f"needs {NEEDED_GIB} GiB of free memory")
    team(2).run(body, timeout=180)
