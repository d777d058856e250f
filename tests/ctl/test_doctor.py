"""expertctl doctor: on real daemons, with faults put in, and on made-up replies."""

import json
import os
import re
import shutil

import pytest
from ctl_tools import mock_control, run

from harness.build import BIN, LIB, damaging, preload
from harness.cluster import reserved_ports
from harness.control import Control
from harness.daemon import Daemon
from harness.gpu import ucx_takes_gpus
from harness.pool import until, until_met

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
ROW_BYTES = 2 * 2304


def doctor(address, flags="", env=NO_GPU, **options):
    """The checks, by name and subject."""
    done = run(f"doctor --addr {address} --json --timeout 20 {flags}", env=env, **options)
    checks = json.loads(done.stdout)["checks"]
    assert done.returncode == any(check["verdict"] == "failure" for check in checks), done.stderr
    for check in checks:
        assert check["evidence"]
        assert bool(check["remedy"]) == (check["verdict"] in ("warning", "failure"))
    return {(check["name"], check["subject"]): check for check in checks}


def having(verdict, checks):
    return {key for key, check in checks.items() if check["verdict"] == verdict}


def test_a_machine_without_gpu_or_rdma_is_healthy():
    with Daemon("--node", "here", env=NO_GPU) as daemon:
        checks = doctor(daemon.address)
        text = run(f"doctor --addr {daemon.address} --no-self-test", env=NO_GPU)
        until(lambda: not daemon.status()["groups"], "its groups have gone")
        assert daemon.log().count(" runs: ") == 1
    assert having("ok", checks) == {("daemon", "here"), ("self_test", "CPU")}
    assert not having("failure", checks)
    for name in ("mps", "peer_access", "gpudirect", "rdma", "gid", "memlock", "peers"):
        assert checks[name, ""]["verdict"] == "skipped"
    assert text.returncode == 0 and "failures: 0" in text.stdout.splitlines()[-1]


def test_links_and_the_path_between_nodes_are_tested(pool):
    checks = doctor(until_met(pool.daemon(nodes=2))[0].address)
    assert having("ok", checks) >= {
        ("peers", "node-1"),
        ("self_test", "lo to node-1's lo"),
        ("self_test", "CPU, between nodes"),
    }
    assert not having("failure", checks)


def test_stale_rows_on_the_cpu_are_caught():
    with Daemon(env=preload("stale_rows", STALE_BYTES=str(ROW_BYTES))) as daemon:
        checks = doctor(daemon.address)
    assert having("failure", checks) == {("self_test", "CPU")}
    assert checks["self_test", "CPU"]["evidence"].startswith("wrong data: rank ")


def test_stale_messages_between_nodes_are_caught(pool, tmp_path):
    stale = damaging("stale 30")
    cluster = until_met(pool.daemon(nodes=2, each={0: stale}))
    # Its private daemons are the expertd beside it.
    (tmp_path / "expertd").symlink_to(stale["program"])
    program = shutil.copy(BIN / "expertctl", tmp_path)
    env = NO_GPU | stale["env"] | {"LD_LIBRARY_PATH": str(LIB)}
    checks = doctor(cluster[0].address, env=env, program=program)
    failures = having("failure", checks)
    assert failures == {("self_test", "lo to node-1's lo"), ("self_test", "CPU, between nodes")}
    assert all("wrong data" in checks[key]["evidence"] for key in failures)


def test_what_cannot_be_reached_is_a_failure(tmp_path):
    with reserved_ports(1) as (nobody,), Daemon("--peers", nobody) as daemon:
        assert having("failure", doctor(nobody)) == {("daemon", "")}
        until(lambda: daemon.peers("unreachable"), "the call has failed")
        checks = doctor(daemon.address, f"--socket {tmp_path}/none")
    assert having("failure", checks) == {("peers", nobody), ("self_test", "CPU")}
    assert "--socket" in checks["self_test", "CPU"]["remedy"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ((), {"good": "is RoCE v2", "local": "is link-local", "old": "no RoCE v2 GID"}),
        (("--gid-index", 0), {"good": "is RoCE v2", "old": "is RoCE v1"}),
    ],
)
def test_gids_are_judged(flags, expected):
    ports = "good; local gids=v2/fe80::1; old gids=v1/192.0.2.1; off state=down; shut fail=open"
    with Daemon("--peers", "127.0.0.1", *flags, env=preload("verbs", MOCK_VERBS=ports)) as daemon:
        checks = doctor(daemon.address, "--no-self-test")
    for name, words in expected.items():
        check = checks["gid", f"{name}:1"]
        assert words in check["evidence"] and (check["verdict"] == "ok") == (name == "good")
    assert [checks["rdma", f"{name}:1"]["verdict"] for name in ("off", "shut")] == [
        "skipped",
        "warning",
    ]


def doctor_of_replies(daemon, status, inspection):
    with Control(daemon) as control:
        status = control.type("StatusResponse")(**status)
        inspection = control.type("InspectResponse")(**inspection)
    with mock_control(Status=status.SerializeToString, Inspect=inspection.SerializeToString) as at:
        return doctor(at)


@pytest.mark.parametrize(("path", "verdict"), [("auto", "warning"), ("direct", "failure")])
def test_another_machine_s_hardware_is_judged(daemon, path, verdict):
    port = {"name": "mlx5_0:1", "transport": "rdma"}
    status = {
        "node": "far\x1b[2J",
        "rails": [{"device": "mlx5_0:1", "transport": "rdma"}],
        "nics": [{"name": "mlx5_0:1"}],
        "locked_memory_limit": 256 << 20,
    }
    inspection = {
        "boot_id": "another",
        "gpu_path": path,
        "gpus": [
            {"uuid": "GPU-a", "nic": "mlx5_0:1", "mps": True},
            {"uuid": "GPU-b", "out_of_reach": ["GPU-a"], "no_direct_reason": "it lacks dma-buf"},
        ],
        "network": {"devices": [port | {"state": "down"}]},
    }
    checks = doctor_of_replies(daemon, status, inspection)
    assert {key: check["verdict"] for key, check in checks.items()} == {
        ("daemon", "far?[2J"): "ok",
        ("gpu", ""): "failure",  # It lacks the CUDA kernels.
        ("mps", ""): "ok",
        ("peer_access", "GPU-b"): "warning",
        ("gpudirect", "GPU-a"): "ok",
        ("gpudirect", "GPU-b"): verdict,
        ("rdma", "mlx5_0:1"): "failure",
        ("gid", ""): "skipped",
        ("memlock", ""): "warning",
        ("peers", ""): "warning",
        ("self_test", "groups"): "skipped",
    }


@pytest.mark.gpu
def test_every_gpu_path_is_tested(pool):
    # Two GPUs at most, to keep it short.
    gpus = ",".join(os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[:2])
    env = {"CUDA_VISIBLE_DEVICES": gpus}
    flags = ("--gpu-path", "direct") if ucx_takes_gpus() else ()
    env["EXPERTD_UNSAFE_UCX_TCP"] = "1" if flags else "0"  # For its private daemons too.
    cluster = until_met(pool.daemon(*flags, nodes=2, env=env))
    checks = doctor(cluster[0].address, env=env)
    assert not having("failure", checks) | having("warning", checks), checks
    assert having("ok", checks) >= {("gpu", ""), ("mps", "")}
    tested = [subject for name, subject in having("ok", checks) if name == "self_test"]
    for executor in ("inline", "daemon"):
        assert any(s.startswith("GPU-") and s.endswith(f"{executor} executor") for s in tested)
    assert "host path, between nodes" in tested
    assert ("direct path, between nodes" in tested) == bool(flags)


@pytest.mark.gpu
def test_the_crossover_is_timed_both_ways_against_the_daemon_s_setting():
    with Daemon("--line-bytes", "48KiB") as daemon:
        checks = doctor(daemon.address, "--no-self-test --crossover", env={})
    check = checks["crossover", ""]
    assert check["evidence"].startswith("--line-bytes is 48"), check
    times = re.findall(r"iB ([\d.]+) / ([\d.]+)", check["evidence"])
    assert len(times) == 7 and all(float(us) > 0 for pair in times for us in pair), check


def test_the_crossover_is_skipped_without_a_gpu():
    with Daemon(env=NO_GPU) as daemon:
        checks = doctor(daemon.address, "--no-self-test --crossover")
    assert ("crossover", "") in having("skipped", checks)


@pytest.mark.gpu
def test_a_daemon_that_cannot_see_the_gpus_is_a_failure():
    with Daemon(env=NO_GPU) as daemon:
        assert having("failure", doctor(daemon.address, "--no-self-test", env={})) == {("gpu", "")}
