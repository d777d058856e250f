import pytest

from harness.records import HEADER, report_type


@pytest.fixture(scope="session")
def pack():
    """Packs a Report that is given as dictionaries."""
    kind = report_type()
    return lambda report: kind(**report).SerializeToString()


@pytest.fixture
def dump(pack, tmp_path):
    """Writes such a Report as a daemon would, and gives the file's path."""

    def write(report):
        path = tmp_path / "records"
        path.write_bytes(HEADER + pack(report))
        return path

    return write
