"""The image, in containers that have no network, no capabilities and a read-only root."""

import contextlib
import json
import os
import subprocess

import pytest
from deploy_tools import PATIENCE, example, pod_of, run

from harness.build import BIN
from harness.pool import until


class Containers:
    def __init__(self, stack, image, folder):
        self.stack, self.image, self.folder = stack, image, folder
        self.runc = ["runc", "--root", folder / "state"]
        self.config = json.loads(image.buildah("inspect", image.container))["OCIv1"]["config"]

    def start(self, name, user, command, mounts):
        """Each has namespaces of its own, as runc's default specification gives."""
        bundle = self.folder / name
        bundle.mkdir()
        run("runc", "spec", "--bundle", bundle)
        spec = json.loads((bundle / "config.json").read_text())
        spec["root"] = {"path": str(self.image.root), "readonly": True}
        spec["process"] |= {"terminal": False, "args": command, "capabilities": {}}
        spec["process"] |= {"user": {"uid": user, "gid": user}, "env": self.config["Env"]}
        for place, (source, access) in mounts.items():
            mount = {"destination": place, "source": str(source), "options": ["bind", access]}
            spec["mounts"].append(mount)
        (bundle / "config.json").write_text(json.dumps(spec))
        name = f"expertd-{os.getpid()}-{name}"
        process = subprocess.Popen(
            [*self.runc, "run", "--bundle", bundle, name],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.stack.enter_context(process)
        self.stack.callback(subprocess.run, [*self.runc, "delete", "--force", name], check=False)
        return process


@pytest.fixture
def containers(image, tmp_path):
    with contextlib.ExitStack() as stack:
        yield Containers(stack, image, tmp_path)


def test_a_daemon_serves_two_clients_that_share_only_its_directory(containers, tmp_path):
    sockets = tmp_path / "sockets"
    sockets.mkdir()
    assert containers.config["User"] == "7410:7410"
    os.chown(sockets, 7410, 7410)
    (sidecar,) = pod_of(example("sidecar.yaml")[0])["initContainers"]
    flags = [flag for flag in sidecar["args"] if flag.startswith(("--tenants", "--grace"))]
    command = [*containers.config["Entrypoint"], *flags, "--peers=127.0.0.1"]
    daemon = containers.start("daemon", 7410, command, {"/run/expertd": (sockets, "rw")})
    until((sockets / "expertd.sock").exists, "the daemon has its socket", PATIENCE)

    # It stands in for a model, and finds the image's library.
    mounts = {"/run/expertd": (sockets, "ro"), "/usr/local/bin/model": (BIN / "example_cpu", "ro")}
    clients = [
        containers.start(f"rank{r}", 1000 + r, ["model", str(r), "2"], mounts) for r in (0, 1)
    ]
    for rank, client in enumerate(clients):
        output, _ = client.communicate(timeout=PATIENCE)
        assert (client.returncode, output) == (0, f"rank {rank}: 16 tokens, 0 wrong values\n")

    daemon.terminate()
    log, _ = daemon.communicate(timeout=PATIENCE)
    assert daemon.returncode == 0 and "the CUDA kernels" in log and "with UCX 1.22" in log, log


def test_its_libraries_lack_nothing_but_the_driver(containers):
    libraries = "/opt/ucx/lib/ucx/*.so.0 /opt/ucx/lib/libibverbs/*.so /usr/local/bin/expert*"
    output, _ = containers.start("ldd", 7410, ["sh", "-c", f"ldd {libraries}"], {}).communicate()
    assert "libuct_cuda.so.0:" in output and "libmlx5-rdmav" in output
    missing = {line.split()[0] for line in output.splitlines() if "not found" in line}
    assert missing == {"libcuda.so.1", "libnvidia-ml.so.1"}
