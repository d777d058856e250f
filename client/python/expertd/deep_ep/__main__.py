"""Usage: python -m expertd.deep_ep COMMAND [ARGUMENT...]
       python -m expertd.deep_ep --path

Runs a command in which `import deep_ep` gives expertd.deep_ep, also in its worker processes.
With --path, prints the folder that does this when it comes first in PYTHONPATH.
"""

import sys

from .._programs import execute
from ._opt_in import FOLDER, install


def main(command: list[str]) -> int:
    if command == ["--path"]:
        print(FOLDER)
        return 0
    if command in (["-h"], ["--help"]):
        print(__doc__, end="")
        return 0
    if not command or command[0].startswith("-"):
        print(__doc__, end="", file=sys.stderr)
        return 2
    install()
    try:
        execute(command[0], command)
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
