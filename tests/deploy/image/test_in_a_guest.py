"""The chart's pods under a real kubelet, and the unit under a real systemd, with Soft-RoCE."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from deploy_tools import pod_of, render, write_secret

from harness.build import BUILD, ROOT
from harness.happenings import program

pytestmark = pytest.mark.timeout(1900)

GUEST = ROOT / "tests/rdma/rxe-vm.sh"
SMALL = {
    "image": {"repository": "localhost/expertd", "tag": "test", "pullPolicy": "Never"},
    "resources": {"requests": {"cpu": "100m", "memory": "256Mi"}},
    "gpu": {"enabled": False},
}


def in_guest(script, folder, *programs):
    for name in ("qemu-system-x86_64", *programs):
        program(name)
    command = (GUEST, Path(__file__).with_name(script), sys.executable, BUILD, folder)
    env = os.environ | {"RXE_VM_MEM": "5G", "RXE_VM_CPUS": "2", "RXE_VM_TIMEOUT": "1800"}
    output = ""
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as guest:
        for line in guest.stdout:
            print(line, end="", flush=True)  # With -s, for whoever is waiting.
            output += line
    assert guest.returncode == 0
    return output


def write_pod(path, values):
    """The chart's pod, less what a kubelet cannot get without an API server or a device plugin."""
    objects = render({**SMALL, "hostDirectory": f"/run/{path.stem}", **values})
    spec, secret = pod_of(objects["DaemonSet"]), path.with_name("secret")
    if not secret.exists():
        write_secret(objects["Secret"], secret)
    spec["volumes"][-1] = {"name": "tls", "hostPath": {"path": str(secret)}}
    for container in spec["initContainers"] + spec["containers"]:
        container["resources"].pop("limits", None)
    for field in ("nodeSelector", "priorityClassName", "runtimeClassName"):
        spec.pop(field, None)
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": path.stem}, "spec": spec}
    path.write_text(json.dumps(pod))


def rdma_values(node):
    """Without an API server, a pod on the host's network has the address 127.0.0.1."""
    return {
        "hostNetwork": True,
        "ports": {"grpc": 7410 + node, "metrics": 7420 + node, "health": 7430 + node},
        "rdma": {"enabled": True, "resources": {"rdma/shared": 1}},
        "netDevices": [f"rxe{node}"],
        "extraArgs": ["--peers=127.0.0.1:7410,127.0.0.1:7411", f"--node=node-{node}"],
    }


def test_a_kubelet_runs_the_chart_s_pods(image, tmp_path):
    for name, change in ("expertd", ()), ("sandbox", ("--entrypoint", '["sleep", "infinity"]')):
        image.buildah("config", *change, image.container)
        archive = f"oci-archive:{tmp_path / name}.tar:localhost/{name}:test"
        image.buildah("commit", "--quiet", image.container, archive)
    plain = {"tenants": {"chat": {}}, "netDevices": "eth0"}  # Here it too has the RDMA devices.
    write_pod(tmp_path / "plain.json", plain)
    write_pod(tmp_path / "plain.next", {**plain, "extraArgs": ["--stall-after=9"]})
    write_pod(tmp_path / "gpu.json", {"gpu": {"enabled": True}})
    for node in range(2):
        write_pod(tmp_path / f"rdma{node}.json", rdma_values(node))

    output = in_guest("kubelet.sh", tmp_path, "containerd", "kubelet")
    assert "/run/plain/chat belongs to 7410" in output and "round 1 is correct" in output
    assert int(re.search(r"rxe0 sent (\d+) packets", output)[1]) > 100
    assert "RDMA on rxe0:1, with UCX 1.22" in output and "is reached by RDMA" in output
    assert "not ready: RDMA port rxe1:1 is in state down" in output


def test_systemd_runs_the_unit(tmp_path):
    output = in_guest("systemd.sh", tmp_path, "systemctl")
    for words in (
        "a bad flag leaves it failed",
        "a member: rank 0: 16 tokens, 0 wrong values",
        "anyone else is refused",
        "round 2 is correct",
        "the directory is the same",
        "RDMA on rxe0:1",
    ):
        assert words in output
    assert output.count("is taken over") == 2
