import pytest

from harness.control import Control
from harness.daemon import Daemon


@pytest.fixture(scope="session")
def pack():
    """Packs a Report that is given as dictionaries."""
    with Daemon() as daemon, Control(daemon) as control:
        report_type = control.type("Report")
    return lambda report: report_type(**report).SerializeToString()


@pytest.fixture
def dump(pack, tmp_path):
    """Writes such a Report as a daemon would, and gives the file's path."""

    def write(report):
        path = tmp_path / "records"
        path.write_bytes(b"expertd records 1\n" + pack(report))
        return path

    return write
