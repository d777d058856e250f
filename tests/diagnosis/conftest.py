import functools

import pytest

from diagnosis.crafted import Crafted
from harness.control import Control
from harness.daemon import Daemon


@pytest.fixture(scope="session")
def report_type():
    with Daemon() as daemon, Control(daemon) as control:
        return control.type("Report")


@pytest.fixture
def craft(report_type, tmp_path):
    return functools.partial(Crafted, report_type, tmp_path / "records")
