import functools

import pytest

from diagnosis.crafted import Crafted
from harness.records import report_type


@pytest.fixture
def craft(tmp_path):
    return functools.partial(Crafted, report_type(), tmp_path / "records")
