"""A file of records: a header, then a packed Report."""

import functools

from harness.control import Control
from harness.daemon import Daemon

HEADER = b"expertd records 1\n"


@functools.cache
def report_type():
    with Daemon() as daemon, Control(daemon) as control:
        return control.type("Report")
