"""What the tests share: the build, daemons, rank processes and the reference."""

import os

os.environ["EXPERTD_JOB"] = "test"  # Each test and benchmark has daemons of its own.
