"""Where the programs and the library under test are."""

import os
import shlex
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("EXPERTD_BUILD", ROOT / "build")).resolve()
BIN = BUILD / "bin"
LIB = BUILD / "lib"
# One from another build, such as with ThreadSanitizer, whose library Python could not load.
DAEMON = Path(os.environ.get("EXPERTD_TEST_DAEMON", BIN / "expertd")).resolve()

# A command prefix for every daemon and rank process, such as compute-sanitizer.
WRAPPER = shlex.split(os.environ.get("EXPERTD_TEST_WRAPPER", ""))


def preload(*names, **variables):
    """The environment of a process that loads tests/c's libraries of those names."""
    libraries = [os.environ.get("LD_PRELOAD", ""), *(f"{LIB}/libpreload_{n}.so" for n in names)]
    options = f"{os.environ.get('ASAN_OPTIONS', '')}:verify_asan_link_order=0"
    return {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": options, **variables}


def damaging(damage, **variables):
    """The keywords of a Daemon that is linked with tests/c/damage_messages.c."""
    return {"program": BIN / "expertd_damaged", "env": {"DAMAGE": damage, **variables}}
