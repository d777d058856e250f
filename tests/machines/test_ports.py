"""Daemons on hosts with several kinds of RDMA port."""

import os
from pathlib import Path

import pytest
from machine_tools import findings, joined, machine

from harness.daemon import Daemon
from harness.metrics import metrics_text
from harness.network import private_network
from harness.nodes import CPU
from harness.pool import until_met
from harness.reference import Shape

FAST = "link=infiniband speed=128"


@pytest.fixture
def hosts(pool):
    """Starts two daemons with no flag for their ports."""
    with private_network(2) as network:

        def start(*ports):
            each = {
                n: {"env": machine("gpus=2", p, PRETEND_ON="eth0")} for n, p in enumerate(ports)
            }
            flags = "--metrics-listen", "127.0.0.1:0"
            return until_met(pool.daemon(*flags, nodes=2, network=network, each=each))

        yield start


def rails(daemon):
    return [rail["device"] for rail in daemon.status()["rails"]]


def test_a_mixed_host_takes_its_fast_fabric_with_no_flag(pool, hosts):
    ports = f"eth width=1 gids=x,v2/192.0.2.1; ib0 {FAST}; ib1 {FAST}; store link=infiniband"
    cluster = hosts(ports, ports)
    assert rails(cluster[0]) == ["ib0:1", "ib1:1", "eth0"]
    assert "pretending ib0:1: GID index unset, relaxed ordering " in cluster[0].log()
    assert "relaxed ordering unset" not in cluster[0].log()
    pool.team(CPU, 4, cluster).join(Shape(hidden=7168)).round()
    assert all(rail["bytes_sent"] for rail in cluster[0].status()["rails"][:2])
    assert "tcp_fallback" not in findings(cluster[0])


@pytest.mark.parametrize(
    ("ports", "reason"),
    [
        ((f"a {FAST}", "a"), "its RDMA ports are on ethernet, but this node's on infiniband"),
        (("a link=efa",) * 2, "a:1 is EFA, which needs UCX 1.19 or later with its EFA module"),
        (("a gids=v1/192.0.2.1",) * 2, "a:1 has no RoCE v2 GID"),
    ],
    ids=["two_fabrics", "efa", "no_gid"],
)
def test_tcp_beside_an_idle_port_is_told_everywhere(pool, hosts, ports, reason):
    cluster = hosts(*ports)
    pool.team(CPU, 2, cluster).join(Shape(2)).round()
    assert reason in findings(cluster[0])["tcp_fallback"] and reason in cluster[0].log()
    assert 'expertd_peer_fell_back{peer="node-1"} 1\n' in metrics_text(cluster[0])


@pytest.mark.usefixtures("needs_kernels")
def test_a_nic_that_cannot_reach_the_gpu_copies_and_says_so(hosts):
    cluster, reason = hosts("a", "a"), "a:1 cannot reach rank 0's GPU: nvidia_peermem is not loaded"
    with joined([cluster[0].socket, cluster[1].socket], machine("gpus=2")) as said:
        assert said == [{"warnings": [], "sms": 130}] * 2
        assert cluster[0].status()["groups"][0]["gpu_path"] == "host"
        assert "cannot reach rank" in findings(cluster[0])["host_copies"]
        assert reason in cluster[0].log()
        assert 'kind="host_copies"} 1\n' in metrics_text(cluster[0])


def test_a_shipper_runs_beside_its_port(folder):
    cores = os.sched_getaffinity(0)
    if len(cores) < 2:
        pytest.skip("there is only one core")
    for name, near in (("a", f"{max(cores)}-{max(cores) + 2},900"), ("b", "901-910")):
        (folder / name / "device").mkdir(parents=True)
        (folder / name / "device" / "local_cpulist").write_text(f"{near}\n")
    env = machine(ports=f"a sysfs={folder}/a; b sysfs={folder}/b")
    with Daemon("--peers", "127.0.0.1", "--net-devices", "a,b", env=env) as daemon:
        threads = Path(f"/proc/{daemon.pid}/task").glob("*/comm")
        shippers = sorted(int(t.parent.name) for t in threads if t.read_text() == "shipper\n")
        assert sorted(map(len, map(os.sched_getaffinity, shippers))) == [1, len(cores), len(cores)]
