"""bench and demo on several private daemons."""

import os
import signal
import socket
from pathlib import Path

import pytest
from ctl_tools import DEVICES, ENDLESS, SMALL, Ctl, results, run


@pytest.mark.parametrize("device", DEVICES)
def test_demo_spans_nodes(device):
    rounds = results(f"demo --device {device} --nodes 3")
    assert [(r["nodes"], r["ranks"]) for r in rounds] == [(3, 4)] * 5


def test_demo_gives_every_node_a_rank():
    done = run("demo --nodes 5")
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("5 nodes, each an expertd on loopback, and 5 rank processes")


@pytest.mark.parametrize("device", DEVICES)
def test_the_default_ranks_fit_the_nodes(device):
    cells = results(f"bench --device {device} --nodes 3 --tokens 5 {SMALL}")
    assert [(c["nodes"], c["ranks"]) for c in cells] == [(3, 3), (3, 6)]


@pytest.mark.gpu
def test_ranks_of_different_daemons_share_the_sms():
    one_gpu = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    line = f"bench --device cuda --ranks 4 --tokens 5 {SMALL}"
    (together,), (apart,) = (results(f"{line} --nodes {n}", env=one_gpu) for n in (1, 2))
    assert apart["sms"] == together["sms"] > 0


@pytest.mark.parametrize("nodes", [1, 2])
def test_stray_variables_place_no_daemon(nodes):
    with socket.create_server(("127.0.0.1", 0)) as bystander:
        env = {"EXPERTD_PEERS": f"127.0.0.1:{bystander.getsockname()[1]}", "EXPERTD_NODE": "a\x01"}
        assert results(f"bench --nodes {nodes} --ranks 2 --tokens 5 {SMALL}", env=env)
        bystander.setblocking(False)
        with pytest.raises(BlockingIOError):
            bystander.accept()


def test_every_daemon_inherits_other_variables():
    with Ctl(f"{ENDLESS} --nodes 2", env={"EXPERTD_GPU_PATH": "host"}) as ctl:
        _, daemons = ctl.await_two_ranks(nodes=2)
        environments = [Path(f"/proc/{pid}/environ").read_bytes() for pid in daemons]
    assert [b"EXPERTD_GPU_PATH=host" in each for each in environments] == [True, True]


def test_the_death_of_one_daemon_ends_the_run():
    with Ctl(f"{ENDLESS} --nodes 2") as ctl:
        _, daemons = ctl.await_two_ranks(nodes=2)
        os.kill(daemons[-1], signal.SIGKILL)
        done = ctl.finish()
    assert (done.returncode, done.stdout) == (1, "")
    assert "expertd died of signal 9" in done.stderr
