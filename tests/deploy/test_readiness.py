"""A daemon that cannot use its GPU or NIC is not ready, and says why."""

import os
import re

import grpc
import pytest
from deploy_tools import PATIENCE, attempt

from harness.build import BIN, preload
from harness.daemon import Daemon
from harness.gpu import has_gpu
from harness.metrics import metrics_text
from harness.network import private_network
from harness.pool import until

health = pytest.importorskip("grpc_health.v1.health_pb2")
Stub = pytest.importorskip("grpc_health.v1.health_pb2_grpc").HealthStub
Reply = health.HealthCheckResponse


def has_kernels(daemon):
    return daemon.status()["cuda_kernels"]


@pytest.mark.skipif(has_gpu(), reason="this machine has a GPU")
def test_without_a_driver_it_does_not_start():
    with pytest.raises(RuntimeError, match="--require-gpu is set, but no (CUDA driver|usable GPU)"):
        Daemon("--require-gpu")


def test_without_a_gpu_it_does_not_start(tmp_path):
    with pytest.raises(RuntimeError, match="--require-gpu is set, but no usable GPU.*no device"):
        Daemon("--require-gpu", env=preload("cuda", MOCK_CUDA=f"failed={tmp_path}"))


def test_without_kernels_it_does_not_start(daemon):
    if has_kernels(daemon):
        pytest.skip("this build has the CUDA kernels")
    with pytest.raises(RuntimeError, match="built without nvcc"):
        Daemon("--require-gpu", env=preload("cuda"))


def test_a_gpu_that_fails_turns_readiness_off_but_not_liveness(daemon, tmp_path):
    if not has_kernels(daemon):
        pytest.skip("this build has no CUDA kernels")
    env = preload("cuda", MOCK_CUDA=f"failed={tmp_path}/failed")
    ports = ("--health-listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0")
    with Daemon("--require-gpu", *ports, env=env) as daemon:
        address = re.search(r"health: gRPC (\S+)", daemon.log())[1]
        # The launch is refused, but not before the daemon has a context.
        join = ("--device=cuda", "--ranks=1", "--tokens=1", f"--socket={daemon.socket}")
        refusal = attempt(BIN / "expertctl", "bench", *join, env=os.environ | env).stderr
        assert "Launch" in refusal
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            stub, readiness = Stub(channel), health.HealthCheckRequest(service="readiness")
            changes = stub.Watch(readiness, timeout=PATIENCE)
            assert next(changes).status == Reply.SERVING
            (tmp_path / "failed").touch()
            assert next(changes).status == Reply.NOT_SERVING
            with pytest.raises(grpc.RpcError, match="GPU-a0a0a0a0-.* has failed.*bad memory"):
                stub.Check(readiness, timeout=PATIENCE)
            liveness = health.HealthCheckRequest(service="liveness")
            assert stub.Check(liveness, timeout=PATIENCE).status == Reply.SERVING
        assert "\nexpertd_device_fault 1\n" in metrics_text(daemon)
        assert "not ready: GPU-a0a0a0a0-" in daemon.log()


def test_it_is_not_ready_while_its_interface_is_down():
    with private_network(1) as network:
        (host,) = network.hosts
        with Daemon("--peers", "127.0.0.1", "--net-devices", "eth0", inside=host.inside) as daemon:

            def until_health(words):
                def said():
                    result = daemon.ctl("health")
                    return words in (result.stderr if result.returncode else result.stdout)

                until(said, lambda: f"health says {words!r}:\n{daemon.log()}", PATIENCE)

            network.hub.run("ip link set dev port0 down")
            until_health("not ready: interface eth0 has no carrier")
            network.hub.run("ip link set dev port0 up")
            until_health("SERVING")
            host.run("ip link set dev eth0 down")
            until_health("answers: not ready: interface eth0 is down")
            host.run("ip link delete dev eth0")
            until_health("not ready: interface eth0 is gone")
