import contextlib
import socket

import grpc
import pytest
from daemon_tools import TIMEOUT, is_healthy

STATUS = "/expertd.v1.Control/Status"
METHODS = [
    STATUS,
    "/grpc.health.v1.Health/Check",
    "/grpc.health.v1.Health/Watch",
    "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
]


def failure_of(channel, path, *requests):
    with pytest.raises(grpc.RpcError) as error:
        list(channel.stream_stream(path)(iter(requests), timeout=TIMEOUT))
    assert channel.unary_unary(STATUS)(b"", timeout=TIMEOUT)
    return error.value.code(), error.value.details()


@pytest.mark.parametrize("path", ["/expertd.v1.Control/Other", "/other.Service/Status"])
def test_an_unknown_method_is_unimplemented(channel, path):
    code, details = failure_of(channel, path, b"")
    assert code == grpc.StatusCode.UNIMPLEMENTED
    assert path in details


@pytest.mark.parametrize("path", METHODS)
@pytest.mark.parametrize("request_bytes", [b"\xff" * 20, b"\x0a\x7fshort"], ids=["junk", "cut"])
def test_garbage_is_an_invalid_argument(channel, path, request_bytes):
    code, details = failure_of(channel, path, request_bytes)
    assert code == grpc.StatusCode.INVALID_ARGUMENT
    assert "not a valid" in details


def test_a_call_without_a_request_is_an_invalid_argument(channel):
    assert failure_of(channel, STATUS) == (
        grpc.StatusCode.INVALID_ARGUMENT,
        f"{STATUS} needs a request",
    )


def test_a_huge_request_is_refused(channel):
    code, _ = failure_of(channel, STATUS, bytes(1 << 20))
    assert code == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_fields_of_a_newer_client_are_ignored(daemon, channel):
    reply = channel.unary_unary(STATUS)(b"\x78\x01", timeout=TIMEOUT)
    assert daemon.socket.encode() in reply


def test_plain_http_is_turned_away_without_log_noise(daemon):
    before = daemon.log()
    host, port = daemon.address.split(":")
    with socket.create_connection((host, int(port)), TIMEOUT) as client:
        client.sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
        with contextlib.suppress(ConnectionResetError):
            while client.recv(4096):
                pass
    assert is_healthy(daemon.address)
    assert daemon.log() == before
