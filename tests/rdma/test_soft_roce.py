"""Two daemons over real verbs: Soft-RoCE devices in a guest."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from harness.build import BIN

HERE = Path(__file__).parent
MTU = 4096  # RoCE's largest.
# Emulated arithmetic is slow, and plain float32 rows need the least of it for their bytes.
BENCH = (
    "--ranks 4 --experts 16 --top-k 4 --pairs 2 --replays 1 --sets 1 "
    "--dtype float32 --format plain --hidden 2688"
)
# Each node's devices. Two tokens travel in one eager message, and 48 are pulled, and then put.
RUNS = {
    "one rail": "rxe0 rxe1 --tokens 2,48",
    "two rails": "rxe0,rxe1 rxe0,rxe1 --tokens 2,48",
    "tcp": "rxe0 veth1 --tokens 2",
}

pytestmark = [pytest.mark.timeout(700), pytest.mark.xdist_group("guest")]


@pytest.fixture(scope="module")
def runs():
    """The report and the log of each of RUNS. They share a guest, which is slow to boot."""
    script = shlex.join(map(str, [HERE / "two_nodes.sh", BIN]))
    result = subprocess.run(
        [HERE / "rxe-vm.sh", " && ".join(f"{script} {run} {BENCH}" for run in RUNS.values())],
        env={**os.environ, "RXE_VM_MEM": "4G", "RXE_VM_QUICK": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    parts = re.split(r'^({"bench".*)$', result.stdout, flags=re.M)
    reports, logs = list(map(json.loads, parts[1::2])), parts[:-1:2]
    for report in reports:
        assert report["bench"]["results"] and all(r["checked"] for r in report["bench"]["results"])
    return dict(zip(RUNS, zip(reports, logs, strict=True), strict=True))


def bytes_by_device(status):
    return {rail["device"]: rail["bytes_sent"] for rail in status["rails"]}


def probed_links(report):
    runs = report["probe"]["runs"]
    assert all(run["outcome"] == "ok" and run["messages"] for run in runs)
    return [(run["from_device"], run["to_device"]) for run in runs if run["mode"] == "burst"]


def verdicts(report):
    return {(c["name"], c["subject"]): c["verdict"] for c in report["doctor"]["checks"]}


def test_checked_rounds_cross_the_rdma_devices(runs):
    report, log = runs["one rail"]
    for node, status in enumerate(report["status"]):
        (peer,) = status["peers"]
        assert (peer["transport"], peer["resets"]) == ("rdma", 0), log
        port = status["nics"][node]
        assert (port["state"], port["gid_index"]) == ("active", 1)
        sent = bytes_by_device(status)
        assert sent[f"veth{node}"] == 0 and sent[f"rxe{node}:1"] > 5 << 20
        # The device counts no bytes, but each of its packets holds an MTU at most.
        assert report["sent"][node] * MTU >= sent[f"rxe{node}:1"]
        assert report["received"][1 - node] * MTU >= sent[f"rxe{node}:1"]
        device = report["stats"][node]["nodes"][0]["network"]["devices"][node]
        assert (device["name"], device["state"]) == (f"rxe{node}:1", "active")
        assert device["bytes_sent"] > 5 << 20
        present = [counter["name"] for counter in device["counters"] if not counter["missing"]]
        assert present == ["retransmits", "sequence_errors"]
    assert probed_links(report) == [("rxe0:1", "rxe1:1")]
    for check in [("rdma", "rxe0:1"), ("gid", "rxe0:1"), ("memlock", ""), ("peers", "node-1")]:
        assert verdicts(report)[check] == "ok", report["doctor"]


def test_ranks_are_spread_over_a_node_s_rails(runs):
    report, log = runs["two rails"]
    for status in report["status"]:
        sent = bytes_by_device(status)
        assert min(sent["rxe0:1"], sent["rxe1:1"]) > 2 << 20, log
    assert probed_links(report) == [(f"rxe{a}:1", f"rxe{b}:1") for a in (0, 1) for b in (0, 1)]


def test_a_fall_back_to_tcp_is_logged_and_shown(runs):
    report, log = runs["tcp"]
    first = report["status"][0]
    (peer,) = first["peers"]
    assert (peer["transport"], peer["reason"]) == ("tcp", "it uses no RDMA port")
    assert "is reached by TCP: it uses no RDMA port" in log
    assert bytes_by_device(first)["rxe0:1"] == 0 and report["sent"] == [0, 0]
    assert all(stats["nodes"][0]["network"]["peers"][0]["fell_back"] for stats in report["stats"])
    assert probed_links(report) == [("veth0", "veth1")]
    assert verdicts(report)["peers", "node-1"] == "warning"
