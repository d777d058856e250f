"""Usage: python -m expertd.vllm serve MODEL -dp N [VLLM_FLAG...]

Runs `vllm serve` with expert parallelism on expertd. If no daemon is named or running, it starts
a private one, which ends with the server.
"""

import importlib.util
import shlex
import sys
from typing import Any

from .._arguments import DEFAULT_SOCKET, chosen_socket
from .._errors import Error, InvalidError, NoDaemonError
from .._local_daemon import local_daemon
from . import VLLM_VERSION, register
from ._daemon import why_unreachable
from ._options import KEY, options_of


def _spans_nodes(flags: Any) -> bool:
    return bool(
        flags.headless
        or flags.nnodes > 1
        or flags.data_parallel_rank is not None
        or flags.data_parallel_size_local not in (None, flags.data_parallel_size)
        or "ray" in (flags.data_parallel_backend, flags.distributed_executor_backend)
    )


def _add_expertd(flags: Any) -> None:
    """Works on parsed flags, so that a --config file and dotted keys are merged as ever."""
    extra = flags.additional_config = {KEY: {}, **flags.additional_config}
    options = options_of(extra)
    if options is None:
        raise InvalidError(f"--additional-config turns {KEY} off: use `vllm serve` for that")
    if options.pool:  # Its servers are on a daemon that runs already.
        return
    flags.enable_expert_parallel = True
    # A daemon that refuses this user is still the node's, and the workers will say so.
    absent = FileNotFoundError, ConnectionRefusedError
    if chosen_socket(options.socket) or not isinstance(why_unreachable(DEFAULT_SOCKET), absent):
        return
    if _spans_nodes(flags):
        raise NoDaemonError(
            f"no expertd answers on {DEFAULT_SOCKET}, and a private one cannot reach ranks that "
            "start elsewhere: run expertd on each node, or set $EXPERTD_SOCKET"
        )
    daemon = local_daemon()
    extra[KEY] = {**vars(options), "socket": daemon.socket}
    watch = shlex.join(["expertctl", "--addr", daemon.address, "top"])
    print(f"expertd: started a private daemon; watch it with `{watch}`", file=sys.stderr)


def main(arguments: list[str]) -> int:
    if arguments in (["-h"], ["--help"]):
        print(__doc__, end="")
        return 0
    if arguments[:1] != ["serve"]:
        print(__doc__, end="", file=sys.stderr)
        return 2
    if importlib.util.find_spec("vllm") is None:
        print(f"vLLM is missing: run `pip install 'vllm=={VLLM_VERSION}.*'`", file=sys.stderr)
        return 1
    from vllm.entrypoints.cli import main as cli
    from vllm.entrypoints.cli.serve import ServeSubcommand

    stock = ServeSubcommand.validate

    def validate(command: Any, flags: Any) -> None:
        _add_expertd(flags)
        stock(command, flags)

    ServeSubcommand.validate = validate
    register()  # Even if $VLLM_PLUGINS leaves it out.
    try:
        cli.main()
    except Error as error:
        print(f"expertd: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
