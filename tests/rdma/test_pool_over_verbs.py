"""A pool over real verbs."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from harness.targets import long

HERE = Path(__file__).parent


@long
@pytest.mark.timeout(700)
@pytest.mark.xdist_group("guest")
def test_requests_and_answers_cross_the_rdma_devices(guest_env):
    passed = [f"{name}={guest_env[name]}" for name in ("PYTHONPATH", "EXPERTD_LIBRARY")]
    command = HERE / "rxe-vm.sh", "env", *passed, sys.executable, HERE / "pool_requests.py"
    result = subprocess.run(command, env=guest_env, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    status = json.loads(result.stdout.splitlines()[-1])
    (peer,) = status["peers"]
    assert (peer["transport"], peer["resets"]) == ("rdma", 0)
    assert {rail["device"]: rail["bytes_sent"] for rail in status["rails"]}["rxe0:1"] > 4 << 20
