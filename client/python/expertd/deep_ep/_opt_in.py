"""Makes `import deep_ep` find this package. Installing expertd never does."""

import os
import sys
from pathlib import Path

from .._errors import BusyError

FOLDER = str(Path(__file__).resolve().with_name("shim"))


def install() -> None:
    """Makes `import deep_ep` give this package, here and in processes started from now on."""
    imported = sys.modules.get("deep_ep")
    if imported is not None and imported.__name__ != __package__:
        raise BusyError(f"{imported!r} is imported already: call install() before that")
    sys.path[:] = [FOLDER, *(folder for folder in sys.path if folder != FOLDER)]
    inherited = os.environ.get("PYTHONPATH")
    others = [each for each in inherited.split(os.pathsep) if each != FOLDER] if inherited else []
    os.environ["PYTHONPATH"] = os.pathsep.join([FOLDER, *others])
