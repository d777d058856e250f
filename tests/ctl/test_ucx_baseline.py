"""The comparison with ucx_perftest runs, and its figures follow from its raw terms."""

import json
import subprocess
import sys

import pytest

from baselines.compare_ucx import find_perftest
from baselines.perftest import Perftest
from harness.build import ROOT

pytestmark = pytest.mark.skipif(not find_perftest(), reason="no ucx_perftest")


def test_compare_ucx_reports_bandwidth_and_latency():
    script = ROOT / "tests" / "baselines" / "compare_ucx.py"
    command = [sys.executable, script, *"--rounds 1 --mib 2 --pairs 2 --json".split()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240, check=False)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    bandwidth, latency = report["bandwidth"], report["latency"]
    best = max(each["gb_s"] for each in bandwidth["ucx"])
    assert bandwidth["ratio"] == pytest.approx(bandwidth["expertd_gb_s"] / best)
    assert bandwidth["expertd_gb_s"] > 0
    extra = latency["pair_on_two_daemons_us"] - latency["pair_on_one_daemon_us"]
    assert latency["added_us"] == pytest.approx(extra / 2 - latency["ucx_one_way_us"])


def test_perftest_runs_without_a_server():
    perftest = Perftest(find_perftest(), two_processes=False)
    assert perftest.latency(1024, 20) > 0
    assert perftest.bandwidth(1 << 20, 1 << 20, "default") > 0
