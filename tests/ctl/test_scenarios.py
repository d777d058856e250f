"""expertctl demo --scenario: each shows its cause and its culprit. No test asserts a speed."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
from ctl_tools import TIMEOUT, Ctl, run, wait_until
from report_tools import MS, output

from harness.build import BIN
from harness.targets import takes_the_cores

pytestmark = takes_the_cores

NOBODY = {"user": 65534, "group": 65534, "extra_groups": []}


def play(name):
    return json.loads(output(f"demo --scenario {name} --json"))


def found(answer, kind):
    return [finding for finding in answer["findings"] if finding["kind"] == kind]


def column(answer, call, field):
    return [result[field] for result in answer["results"] if result["call"] == call]


def test_after_idleness_the_time_goes_to_waiting_for_peers():
    answer = play("idle")
    assert [(f["operation"], f["where"]) for f in found(answer, "cold_start")] == [
        ("dispatch", "peer")
    ]
    assert sum(column(answer, "after idleness", "peer_ns")) > 2 * MS


def test_an_ordinary_user_can_slow_a_link_and_no_rank_is_blamed():
    user = NOBODY if os.geteuid() == 0 else {}
    limit = "PATH=$PATH:/usr/sbin; tc qdisc add dev lo root tbf rate 1mbit burst 9k limit 9k"
    try:
        subprocess.run(
            ["unshare", "--map-root-user", "--net", "sh", "-ec", limit],
            check=True,
            capture_output=True,
            cwd="/",
            **user,
        )
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"cannot tell that a user can limit a private network's rate here: {error}")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o755)  # The build may be where that user cannot go.
        for program in ("expertctl", "expertd"):
            shutil.copy(BIN / program, folder)
        done = subprocess.run(
            [f"{folder}/expertctl", "demo", "--scenario", "slow-link", "--json"],
            env={**os.environ, "PATH": "/nowhere", "TMPDIR": "/tmp"},
            cwd="/",
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
            check=False,
            **user,
        )
    assert done.returncode == 0, done.stderr
    answer = json.loads(done.stdout)
    (link,) = found(answer, "slow_link")
    assert {link["node"], link["peer_node"]} == {"node-0", "node-1"}
    assert not found(answer, "late_rank")
    assert sum(column(answer, "16 tokens", "network_ns")) > 10 * MS


def test_the_late_rank_has_the_shortest_time():
    answer = play("C")
    assert [finding["rank"] for finding in found(answer, "late_rank")] == [2]
    for field in ("stopwatch_median_ns", "peer_ns"):
        times = column(answer, "all-reduce", field)
        assert times.index(min(times)) == 2


def test_a_ring_step_in_turns_is_four_operations():
    answer = play("ring")
    assert column(answer, "separate", "operations_per_call") == [4] * 4
    assert column(answer, "batched", "operations_per_call") == [1] * 4
    for result in answer["results"]:
        assert 0 < result["moving_ns"] <= result["total_ns"] <= result["stopwatch_mean_ns"]


def test_marks_name_a_late_rank_and_a_hung_one():
    answer = play("e")
    assert [(f["rank"], f["mark"]) for f in found(answer, "late_rank")] == [(1, "foreign")]
    assert [finding["rank"] for finding in found(answer, "stall")] == [3]
    assert min(column(answer, "nothing", "stopwatch_best_ns")) > 0


def test_the_stopwatch_comes_before_the_answer():
    text = output("demo --scenario ring")
    places = [text.index(part) for part in ("stopwatch", "records say", "4 against 1", "diagnose")]
    assert places == sorted(places)


def test_ctrl_c_leaves_nothing_behind():
    with Ctl("demo --scenario marks") as ctl:
        wait_until(lambda: len(ctl.children()) == 6 or ctl.process.poll() is not None)
        ctl.process.send_signal(signal.SIGINT)
        done = ctl.finish()
    assert (done.returncode, done.stderr) == (-signal.SIGINT, "")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("F", "idle (A), slow-link (B), late-rank (C), ring (D), marks (E)"),
        ("ring --ranks 8", "excludes --ranks"),
    ],
)
def test_bad_usage(flags, message):
    done = run(f"demo --scenario {flags}")
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
