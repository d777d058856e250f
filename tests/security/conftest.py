import pytest
from security_tools import ADMINS, EXTRA_PORTS

from harness.certificates import Authority
from harness.daemon import Daemon


@pytest.fixture(scope="session")
def ca(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("ca"))


@pytest.fixture(scope="session")
def other_ca(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("other"))


@pytest.fixture(scope="session")
def reader(ca):
    return ca.issue("DNS:reader", usage="clientAuth")


@pytest.fixture(scope="session")
def admin(ca):
    return ca.issue(common="alice", usage="clientAuth")


@pytest.fixture(scope="module")
def secured(ca):
    """A daemon with TLS, which tests leave as they found it."""
    with Daemon(*ca.daemon().flags, *ADMINS, *EXTRA_PORTS, "--peers", "127.0.0.1") as daemon:
        yield daemon
