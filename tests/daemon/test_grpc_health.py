import grpc
import pytest
from daemon_tools import TIMEOUT

messages = pytest.importorskip("grpc_health.v1.health_pb2")
services = pytest.importorskip("grpc_health.v1.health_pb2_grpc")
Reply = messages.HealthCheckResponse


def check(channel, service):
    request = messages.HealthCheckRequest(service=service)
    return services.HealthStub(channel).Check(request, timeout=TIMEOUT).status


def watch(channel, service):
    request = messages.HealthCheckRequest(service=service)
    return services.HealthStub(channel).Watch(request, timeout=TIMEOUT)


@pytest.mark.parametrize("service", ["", "expertd.v1.Control"])
def test_check_says_serving(channel, service):
    assert check(channel, service) == Reply.SERVING


@pytest.mark.parametrize("service", ["expertd", "%s%n", "专家" * 200], ids=range(3))
def test_check_of_an_unknown_service_is_not_found(channel, service):
    with pytest.raises(grpc.RpcError) as error:
        check(channel, service)
    assert error.value.code() == grpc.StatusCode.NOT_FOUND
    assert service[:10] in error.value.details()


def test_watchers_hear_of_the_shutdown(daemon, channel):
    streams = [watch(channel, service) for service in ["", "expertd.v1.Control"] * 10]
    assert {next(stream).status for stream in streams} == {Reply.SERVING}
    daemon.stop()
    for stream in streams:
        assert next(stream).status == Reply.NOT_SERVING
        with pytest.raises(grpc.RpcError) as error:
            next(stream)
        assert error.value.code() == grpc.StatusCode.UNAVAILABLE


def test_watch_of_an_unknown_service_stays_open(daemon, channel):
    stream = watch(channel, "other")
    assert next(stream).status == Reply.SERVICE_UNKNOWN
    assert check(channel, "") == Reply.SERVING
    assert not stream.done()
    daemon.stop()
    with pytest.raises(grpc.RpcError) as error:
        next(stream)
    assert error.value.code() == grpc.StatusCode.UNAVAILABLE


def test_cancelled_watches_leave_the_daemon_serving(channel):
    for turn in range(200):
        stream = watch(channel, "")
        if turn % 2:
            assert next(stream).status == Reply.SERVING
        stream.cancel()
    assert check(channel, "") == Reply.SERVING
