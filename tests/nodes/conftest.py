import pytest

from harness.network import private_network


@pytest.fixture
def network():
    with private_network(3) as made:
        yield made
