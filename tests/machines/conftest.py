import pytest

from harness.daemon import Daemon


@pytest.fixture(scope="session")
def needs_kernels():
    with Daemon() as daemon:
        if not daemon.status()["cuda_kernels"]:
            pytest.skip("this build has no CUDA kernels")
