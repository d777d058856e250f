"""One expertctl bench on each node, with no channel between them but their daemons."""

import contextlib
import json
import os
import signal

import pytest
from ctl_tools import DEVICES, ENDLESS, SMALL, Ctl, run, wait_until

from harness.cluster import Cluster, Topology


@pytest.fixture
def cluster():
    with Cluster(Topology(nodes=2)) as started:
        yield started


def placed(line, daemon, node):
    return f"{line} --socket {daemon.socket} --node-rank {node}"


def run_together(*lines, **options):
    with contextlib.ExitStack() as stack:
        instances = [stack.enter_context(Ctl(line, **options)) for line in lines]
        return [instance.finish() for instance in instances]


def run_on_each(cluster, *lines, **options):
    return run_together(*(placed(line, cluster[n], n) for n, line in enumerate(lines)), **options)


@pytest.mark.parametrize("device", DEVICES)
def test_every_instance_reports_the_same(cluster, device):
    # Here the nodes share a GPU, where each operation waits for every other test's time slice.
    sizes, batches = ((2, 3), (9,)) if device == "cuda" else ((2, 3, 3), (1, 9))
    line = f"bench --device {device} --nodes 2 {SMALL} --json" + " --sms 8" * (device == "cuda")
    line += f" --ranks {','.join(map(str, sizes))} --tokens {','.join(map(str, batches))}"
    first, second = run_on_each(cluster, line, line)
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert first.stdout == second.stdout
    cells = json.loads(first.stdout)["results"]
    assert [(c["nodes"], c["ranks"], c["tokens"], c["checked"]) for c in cells] == [
        (2, ranks, tokens, True) for ranks in sizes for tokens in batches
    ]
    assert cluster[0].status()["rails"][0]["bytes_sent"] > 0


def test_a_run_can_follow_another_of_the_same_name(cluster):
    line = f"bench --nodes 2 --ranks 2 --tokens 3 {SMALL}"
    for _ in range(3):
        first, second = run_on_each(cluster, line, line)
        assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
        assert first.stdout == second.stdout != ""


def test_runs_of_different_groups_share_daemons(cluster):
    lines = [f"bench --nodes 2 --ranks 2 --tokens {n} {SMALL} --group g{n}" for n in (1, 2)]
    done = run_together(*(placed(line, cluster[n], n) for line in lines for n in (0, 1)))
    assert [each.returncode for each in done] == [0] * 4
    assert [each.stdout.splitlines()[-1].split()[2] for each in done] == ["1", "1", "2", "2"]


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--tokens 1,2", "node 0 has --tokens 1,16,128, but node 1 has --tokens 1,2"),
        ("--ranks 4", "node 0 has --ranks 2,4, but node 1 has --ranks 4"),
        ("--replays 3", "node 0 has no --replays, but node 1 has --replays 3"),
        ("--seed 0", "node 0 has --seed 1, but node 1 has --seed 0"),
        ("--eager", "node 0 has no --eager, but node 1 has --eager"),
        ("--device cuda", "node 0 has --device cpu, but node 1 has --device cuda"),
        ("--nodes 3", "differ in --nodes"),
    ],
)
def test_both_hear_of_flags_that_disagree(cluster, flag, cause):
    for done in run_on_each(cluster, "bench --nodes 2", f"bench --nodes 2 {flag}"):
        assert (done.returncode, done.stdout) == (1, "")
        assert cause in done.stderr


def test_two_instances_on_one_daemon_are_refused(daemon):
    for done in run_together(*(placed("bench --nodes 2", daemon, node) for node in (0, 1))):
        assert (done.returncode, done.stdout) == (1, "")
        assert "use the same daemon" in done.stderr


def test_a_node_rank_that_is_taken_is_named(cluster):
    with Ctl(placed("bench --nodes 2", cluster[0], 0)):
        wait_until(lambda: cluster[0].status()["groups"])
        done = run(placed("bench --nodes 2", cluster[1], 0))
    assert done.returncode == 1
    assert "another instance has --node-rank 0" in done.stderr


def test_a_missing_instance_is_named(cluster):
    done = run(placed("bench --nodes 2 --join-timeout 200ms", cluster[0], 0))
    assert (done.returncode, done.stdout) == (1, "")
    assert "not every node's instance came" in done.stderr
    assert "rank 1" in done.stderr


def test_all_hear_of_a_node_without_a_gpu(cluster):
    line = "bench --nodes 2 --device cuda"
    for done in run_on_each(cluster, line, line, env={"CUDA_VISIBLE_DEVICES": ""}):
        assert (done.returncode, done.stdout) == (1, "")
        assert "on node 0: " in done.stderr


def test_a_failure_on_one_node_fails_all(cluster):
    lines = [placed(f"{ENDLESS} --nodes 2", cluster[node], node) for node in (0, 1)]
    with Ctl(lines[0]) as first, Ctl(lines[1]) as second:
        wait_until(lambda: [g["epoch"] > 0 for g in cluster[1].status()["groups"]] == [True] * 2)
        (rank,) = second.children()
        os.kill(rank, signal.SIGKILL)
        for done in (first.finish(), second.finish()):
            assert (done.returncode, done.stdout) == (1, "")
            assert "rank 1" in done.stderr
