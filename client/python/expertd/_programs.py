"""Finds expertd and expertctl. In a wheel they lie inside the package, beside their libraries."""

import os
import shutil
import signal
import sys
from pathlib import Path
from typing import NoReturn

from . import _native
from ._errors import UnsupportedError

_PACKAGED = Path(__file__).parent / "bin"


def find(name: str) -> str:
    """The package's own program, or the one that goes with $EXPERTD_LIBRARY, or the PATH's."""
    folders = [str(_PACKAGED)]
    if os.sep in _native.PATH:
        folders.append(str(Path(_native.PATH).parent.parent / "bin"))
    program = shutil.which(name, path=os.pathsep.join(folders + os.get_exec_path()))
    if program is None:
        raise UnsupportedError(f"{name} is neither in {' nor in '.join(folders)} nor on the PATH")
    return program


def execute(program: str | Path, arguments: list[str]) -> NoReturn:
    """Replaces this process, or raises OSError and leaves it as it was."""
    # Python ignores these, and the program would inherit that.
    handlers = {n: signal.signal(n, signal.SIG_DFL) for n in (signal.SIGPIPE, signal.SIGXFSZ)}
    try:
        os.execvp(program, arguments)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _become(name: str) -> NoReturn:
    try:
        execute(_PACKAGED / name, [name, *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"cannot run {_PACKAGED / name}: {error.strerror}")


def run_expertd() -> NoReturn:
    _become("expertd")


def run_expertctl() -> NoReturn:
    _become("expertctl")
