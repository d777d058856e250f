"""Markers and fixtures for every test folder."""

import contextlib
import gc
import os
import sys
import tempfile
from pathlib import Path

import pytest

# scripts/test installs packages without bytecode, so whoever imports them first must keep it.
sys.dont_write_bytecode = False
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

gc.set_threshold(700, 10, 1000)  # As in sitecustomize.py.

TESTS = Path(__file__).resolve().parent
sys.path[:0] = [str(TESTS), str(TESTS.parent / "client" / "python")]
pytest.register_assert_rewrite("harness")

from harness import gpu  # noqa: E402
from harness.build import LIB  # noqa: E402
from harness.cluster import Topology  # noqa: E402
from harness.daemon import Daemon  # noqa: E402
from harness.pool import Pool  # noqa: E402

os.environ.setdefault("EXPERTD_LIBRARY", str(LIB / "libexpertd.so"))
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Or each rank would start a thread for each core.
# Child processes import the same code as the tests.
os.environ["PYTHONPATH"] = os.pathsep.join(
    [str(TESTS), str(TESTS.parent / "client" / "python")]
    + ([os.environ["PYTHONPATH"]] if os.environ.get("PYTHONPATH") else [])
)


def pytest_configure(config):
    config.addinivalue_line("markers", "host_path: its groups cannot take the direct path")
    config.addinivalue_line("markers", "sanitize: a short subset that covers every kernel path")
    config.addinivalue_line("markers", "three_gpu_nodes: a GPU runs it on three daemons too")
    config.addinivalue_line("markers", "without_mps: it is skipped under MPS")


@pytest.hookimpl(tryfirst=True)  # Before -m looks at the marks.
def pytest_collection_modifyitems(items):
    for item in items:
        if "may_kill" in item.fixturenames:
            item.add_marker(pytest.mark.without_mps)
        if item.get_closest_marker("without_mps") and gpu.UNDER_MPS:
            item.add_marker(pytest.mark.skip(reason="it cannot run under MPS"))
        if item.get_closest_marker("gpu") and not gpu.has_gpu():
            item.add_marker(pytest.mark.skip(reason="no CUDA GPU"))


def pytest_collection_finish():
    gc.freeze()  # Or each gc.collect() in a test would walk every module and every test.


@pytest.fixture(scope="session", autouse=True)
def _gpu_sharing():
    with contextlib.ExitStack() as stack:
        if gpu.PRIVATE_MPS and gpu.has_gpu():
            stack.enter_context(gpu.private_mps())
        if gpu.SHARING == "half" and gpu.has_gpu():
            stack.enter_context(gpu.half_held())
        if gpu.SHARING in ("split", "alone"):
            os.environ.update(gpu.split(alone=gpu.SHARING == "alone"))
        if gpu.SHARING == "emulated":
            os.environ["LD_LIBRARY_PATH"] = str(gpu.EMULATOR)
        yield


@pytest.fixture
def folder():
    """Shorter than tmp_path, because a socket's path must fit in 108 bytes."""
    with tempfile.TemporaryDirectory(prefix="xpd-") as name:
        yield Path(name)


@pytest.fixture
def daemon():
    with Daemon() as started:
        yield started


@pytest.fixture(scope="session")
def session_pool():
    pool = Pool()
    yield pool
    pool.close()


@pytest.fixture
def pool(session_pool):
    session_pool.topology = Topology()
    yield session_pool
    session_pool.end_test()
