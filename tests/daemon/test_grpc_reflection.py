import grpc
import pytest
from daemon_tools import TIMEOUT
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Both versions have one wire format.
messages = pytest.importorskip("grpc_reflection.v1alpha.reflection_pb2")


@pytest.fixture(params=["v1", "v1alpha"])
def converse(request, channel):
    method = channel.stream_stream(
        f"/grpc.reflection.{request.param}.ServerReflection/ServerReflectionInfo",
        request_serializer=messages.ServerReflectionRequest.SerializeToString,
        response_deserializer=messages.ServerReflectionResponse.FromString,
    )

    def ask(*questions):
        requests = [messages.ServerReflectionRequest(**question) for question in questions]
        replies = list(method(iter(requests), timeout=TIMEOUT))
        assert [reply.original_request for reply in replies] == requests
        return replies

    return ask


def file_in(reply):
    (encoded,) = reply.file_descriptor_response.file_descriptor_proto
    return descriptor_pb2.FileDescriptorProto.FromString(encoded)


def test_every_service_is_listed_and_described(converse):
    (reply,) = converse({"list_services": ""})
    names = sorted(service.name for service in reply.list_services_response.service)
    assert names == [
        "expertd.v1.Control",
        "expertd.v1.Peer",
        "grpc.health.v1.Health",
        "grpc.reflection.v1.ServerReflection",
        "grpc.reflection.v1alpha.ServerReflection",
    ]
    files = map(file_in, converse(*({"file_containing_symbol": name} for name in names)))
    assert [f"{file.package}.{file.service[0].name}" for file in files] == names


def test_status_can_be_called_by_its_reflected_descriptor(daemon, channel, converse):
    (reply,) = converse({"file_containing_symbol": "expertd.v1.Control"})
    pool = descriptor_pool.DescriptorPool()

    def add(file):
        for imported in converse(*({"file_by_filename": name} for name in file.dependency)):
            add(file_in(imported))
        pool.Add(file)

    add(file_in(reply))
    method = pool.FindMethodByName("expertd.v1.Control.Status")
    request = message_factory.GetMessageClass(method.input_type)()
    call = channel.unary_unary("/expertd.v1.Control/Status")
    encoded = call(request.SerializeToString(), timeout=TIMEOUT)
    status = message_factory.GetMessageClass(method.output_type).FromString(encoded)
    assert status.socket == daemon.socket
    assert list(daemon.status()) == [field.name for field in method.output_type.fields]


def test_files_are_found_by_name_and_by_any_symbol(converse):
    replies = converse(
        {"file_by_filename": "expertd.proto"},
        {"file_containing_symbol": "expertd.v1.Control.Status"},
        {"file_containing_symbol": "expertd.v1.Group.waiting_for"},
        {"file_containing_symbol": "grpc.health.v1.HealthCheckResponse.ServingStatus"},
    )
    names = [file_in(reply).name for reply in replies]
    assert names == ["expertd.proto"] * 3 + ["grpc/health/v1/health.proto"]


def test_what_is_unknown_is_not_found_and_the_stream_goes_on(converse):
    symbols = ["", "expertd.v1", "expertd.v1.Contro", "expertd.v1.Control.", "expertd.v1.Group.x"]
    *unknown, empty, known = converse(
        *({"file_containing_symbol": symbol} for symbol in symbols),
        {"file_by_filename": "other.proto"},
        {"file_containing_extension": {"containing_type": "expertd.v1.Group"}},
        {"all_extension_numbers_of_type": "other.Type"},
        {},
        {"all_extension_numbers_of_type": "expertd.v1.Group"},
    )
    codes = {reply.error_response.error_code for reply in unknown}
    assert codes == {grpc.StatusCode.NOT_FOUND.value[0]}
    assert empty.error_response.error_code == grpc.StatusCode.INVALID_ARGUMENT.value[0]
    assert known.all_extension_numbers_response.base_type_name == "expertd.v1.Group"
