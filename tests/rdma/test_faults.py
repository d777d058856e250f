"""Dead nodes, partitions and ports that go down, over real verbs."""

import random
import subprocess
from pathlib import Path

import pytest

from harness.build import BIN
from harness.targets import LONG, long

HERE = Path(__file__).parent
KINDS = ["kill", "stop", "freeze", "partition", "port"]
# A node that dies while its peer reconnects, and a port that goes down, are what UCX aborts on.
FAULTS = random.Random(1).choices(KINDS, k=100) if LONG else ["port", "partition", "kill+"]
SECONDS = 600 + 30 * len(FAULTS)


@pytest.mark.timeout(SECONDS + 60)
@pytest.mark.xdist_group("guest")
@pytest.mark.parametrize("guest_env", ["system", pytest.param("newest", marks=long)], indirect=True)
def test_no_fault_ends_a_daemon(guest_env):
    env = {**guest_env, "RXE_VM_TIMEOUT": str(SECONDS), "RXE_VM_QUICK": "1"}
    command = [HERE / "rxe-vm.sh", HERE / "faults.sh", BIN, "6", "2", *FAULTS]
    result = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert result.returncode == 0 and "survived" in result.stdout, result.stdout + result.stderr
