"""expertctl doctor names what is wrong with a made-up cluster."""

import json
import os
import subprocess

import pytest
from machine_tools import machine

from harness.build import BIN
from harness.cluster import UCX
from harness.daemon import TIMEOUT, Daemon
from harness.network import private_network
from harness.nodes import SHORT_GRACE
from harness.pool import until_met


def doctor(daemon, env, *flags, inside=()):
    command = [*inside, BIN / "expertctl", "doctor", "--json", "--addr", daemon.address, *flags]
    done = subprocess.run(
        command, env=os.environ | env, capture_output=True, timeout=4 * TIMEOUT, check=False
    )
    return {(c["name"], c["subject"]): c for c in json.loads(done.stdout)["checks"]}, done.stdout


def uuid(gpu):
    return "-".join(["GPU", *(f"a{gpu}" * size for size in (4, 2, 2, 2, 6))])


@pytest.mark.usefixtures("needs_kernels")
def test_each_pair_of_gpus_is_checked_and_timed():
    env = machine("gpus=3 apart=01 stale=12 slow=20", EXPERTD_SECRET="hunter2")
    with Daemon(env=env) as daemon:
        checks, report = doctor(daemon, env)
    assert b"hunter2" not in report
    apart = checks["peer_access", uuid(0)]
    assert apart["verdict"] == "warning" and uuid(1) in apart["evidence"]

    def pair(reader, owner):
        return checks.get(("gpu_pair", f"{uuid(reader)} from {uuid(owner)}"))

    assert pair(0, 1) is None
    assert pair(1, 2)["verdict"] == "failure" and "stale" in pair(1, 2)["evidence"]
    assert pair(2, 0)["verdict"] == "warning" and pair(2, 0)["gb_s"] < 0.07
    assert all(pair(*sound)["gb_s"] > 0 for sound in [(1, 0), (0, 2), (2, 1)])


@pytest.mark.usefixtures("needs_kernels")
def test_a_pair_is_held_to_the_nvlinks_between_them():
    # 0 and 1 share eighteen links to a switch. 2 has two live links to 0, which has three to it.
    env = machine("gpus=3", MOCK_NVLINKS=f"{'s' * 18}222 {'s' * 18} 0-0")
    with Daemon(env=env) as daemon:
        checks, _ = doctor(daemon, env)
    switched, bridged = (checks["gpu_pair", f"{uuid(0)} from {uuid(n)}"] for n in (1, 2))
    assert (switched["expected_gb_s"], bridged["expected_gb_s"]) == (450, 50)
    assert switched["verdict"] == "warning" and "should give 450" in switched["evidence"]


@pytest.mark.parametrize(
    ("far_side", "verdict", "evidence"),
    [
        ({}, "ok", "messages landed with the right data"),
        ({"PRETEND_LOSS": "1"}, "failure", "landed with wrong data from byte 0"),
        ({"CUDA_VISIBLE_DEVICES": ""}, "skipped", "the peer's rail cannot land it in a GPU"),
    ],
    ids=["sound", "lost_writes", "no_gpu"],
)
def test_each_rail_is_checked_and_timed_in_gpu_memory(pool, far_side, verdict, evidence):
    each = {0: {"env": machine(direct=True)}, 1: {"env": machine(direct=True, **far_side)}}
    cluster = until_met(pool.daemon(*UCX, "--gpu-path", "direct", nodes=2, each=each))
    checks, _ = doctor(cluster[0], {"CUDA_VISIBLE_DEVICES": ""})
    link = "lo to node-1's lo"
    assert checks["self_test", link]["verdict"] == "ok"
    tested = checks["self_test", f"{link} in GPU memory"]
    assert tested["verdict"] == verdict and evidence in tested["evidence"]
    if verdict == "ok":
        assert checks["rail_speed", f"{link} in GPU memory"]["gb_s"] > 0
    probe = cluster[0].ctl("probe", "--gpu-memory", "--messages", "3")
    assert probe.returncode == (verdict != "ok")
    assert ("cannot land peer node-0's probe" in cluster[1].log()) == (verdict == "skipped")


def test_a_probe_outlasts_gpus_that_are_slow_to_start(pool):
    env = machine("starting=2", direct=True)
    cluster = pool.daemon(*UCX, *SHORT_GRACE, "--gpu-path", "direct", nodes=2, env=env)
    flags = "--gpu-memory", "--messages", "3", "--timeout", "20s"
    probe = until_met(cluster)[0].ctl("probe", *flags)
    assert probe.returncode == 0, probe.stdout


@pytest.mark.usefixtures("needs_kernels")
def test_an_old_driver_and_a_silent_copy_are_named():
    env = machine("version=11080", "a")
    with Daemon("--peers", "127.0.0.1", "--net-devices", "a", env=env) as daemon:
        checks, _ = doctor(daemon, env, "--no-self-test")
    assert checks["gpu", ""]["verdict"] == "failure"
    assert "CUDA 11.8" in checks["gpu", ""]["evidence"]
    copying = checks["gpudirect", uuid(0)]
    assert copying["verdict"] == "warning" and "a:1 cannot reach the GPU" in copying["evidence"]


def test_a_slow_rail_is_named(pool):
    with private_network(2) as network:
        cluster = until_met(pool.daemon(nodes=2, network=network))
        host = network.hosts[0]
        host.run("tc qdisc add dev eth0 root tbf rate 400mbit burst 512k limit 16m")
        checks, _ = doctor(cluster[0], {"CUDA_VISIBLE_DEVICES": ""}, inside=host.inside)
    assert checks["self_test", "eth0 to node-1's eth0"]["verdict"] == "ok"
    rail = checks["rail_speed", "eth0 to node-1's eth0"]
    assert rail["verdict"] == "warning" and rail["gb_s"] < 0.06
    assert rail["expected_gb_s"] == 1.25  # A veth claims 10 Gb/s.
