"""What the tests of TLS, admins and floods share."""

import os
import re
import socket
import subprocess

import grpc
import pytest

from harness.build import BIN
from harness.daemon import TIMEOUT
from harness.metrics import metrics_text

health = pytest.importorskip("grpc_health.v1.health_pb2")

ADMINS = ("--admins", "alice, spiffe://cluster/ops")
EXTRA_PORTS = ("--health-listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0")
STATUS, WATCH = "/expertd.v1.Control/Status", "/grpc.health.v1.Health/Watch"


def run(program, *args, env=None, inside=()):
    return subprocess.run(
        [*inside, BIN / program, *map(str, args)],
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=4 * TIMEOUT,
        check=False,
    )


def ctl(daemon, *args, by=None):
    return daemon.ctl(*args, "--timeout", TIMEOUT, *(by.flags if by else ()))


def succeeds(result):
    assert result.returncode == 0, result.stderr
    return result.stdout


def complaint(result, status=1):
    assert result.returncode == status, result.stdout + result.stderr
    return result.stderr


def refusal(call):
    with pytest.raises(grpc.RpcError) as error:
        call()
    return error.value.code().name, error.value.details()


def plain_channel(address, *options):
    own = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    return grpc.insecure_channel(address, [*own, *options])


def connect(stack, address, source="127.0.0.1"):
    host, port = address.split(":")
    return stack.enter_context(socket.create_connection((host, int(port)), TIMEOUT, (source, 0)))


def health_address(daemon):
    return re.search(r"health: gRPC (\S+)", daemon.log()).group(1)


def health_of(daemon, service):
    """Asks the health port as kubelet does, on a new connection."""
    request = health.HealthCheckRequest(service=service).SerializeToString()
    with plain_channel(health_address(daemon)) as channel:
        reply = channel.unary_unary("/grpc.health.v1.Health/Check")(request, timeout=TIMEOUT)
    return health_name(reply)


def health_name(reply):
    kind = health.HealthCheckResponse
    return kind.ServingStatus.Name(kind.FromString(reply).status)


def metric(daemon, name):
    found = re.search(rf"^expertd_{name} (\S+)$", metrics_text(daemon), re.M)
    return found and float(found.group(1))
