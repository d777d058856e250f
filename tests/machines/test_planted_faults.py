"""expertctl doctor names what is wrong with a made-up cluster."""

import json
import os
import subprocess

import pytest
from machine_tools import machine

from harness.build import BIN
from harness.daemon import TIMEOUT, Daemon
from harness.network import private_network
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
