"""Dead nodes, partitions and ports that go down, over real verbs."""

import os
import random
import subprocess
from pathlib import Path

import pytest

from harness.build import BIN, BUILD
from harness.targets import LONG

HERE = Path(__file__).parent
NEWEST = BUILD / "newest" / "lib"  # scripts/test-newest fills it.
KINDS = ["kill", "stop", "freeze", "partition", "port"]
# A node that dies while its peer reconnects, and a port that goes down, are what UCX aborts on.
FAULTS = random.Random(1).choices(KINDS, k=100) if LONG else ["port", "partition", "kill+"]
SECONDS = 600 + 30 * len(FAULTS)


@pytest.mark.timeout(SECONDS + 60)
@pytest.mark.xdist_group("guest")
@pytest.mark.parametrize("ucx", ["system", "newest"])
def test_no_fault_ends_a_daemon(ucx):
    env = {**os.environ, "RXE_VM_MEM": "4G", "RXE_VM_TIMEOUT": str(SECONDS)}
    if ucx == "newest":
        if not NEWEST.exists():
            pytest.skip("scripts/test-newest has not installed the newest UCX")
        env["LD_LIBRARY_PATH"] = str(NEWEST)
    command = [HERE / "rxe-vm.sh", HERE / "faults.sh", BIN, "6", "2", *FAULTS]
    result = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert result.returncode == 0 and "survived" in result.stdout, result.stdout + result.stderr
