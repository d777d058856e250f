import pytest

from harness.network import private_network

TRANSPORTS = {
    "stream": ("EXPERTD_TCP_STREAMS", "1"),
    "lanes": ("EXPERTD_TCP_STREAMS", "3"),
    "ucx": ("EXPERTD_UNSAFE_UCX_TCP", "1"),
}


@pytest.fixture
def network():
    with private_network(3) as made:
        yield made


@pytest.fixture(params=TRANSPORTS)
def each_transport(request, monkeypatch):
    """For the daemons that the test itself starts."""
    monkeypatch.setenv(*TRANSPORTS[request.param])
