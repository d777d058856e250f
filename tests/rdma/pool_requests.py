"""In the guest of rxe-vm.sh: checked requests to servers on another node, of which one is replaced.

Prints the status of the client's daemon.
"""

import contextlib
import json

from harness.daemon import Daemon
from harness.experts import check, connect, serving

SHAPE = {"hidden": 2048, "max_tokens": 128}
FLAGS = "--insecure --require-rdma --peers 192.0.2.1,192.0.2.2 --grace-period 120s".split()


def start(node):
    own = "--node", f"node-{node}", "--net-devices", f"rxe{node}"
    return Daemon(*FLAGS, *own, listen=f"192.0.2.{node + 1}:7410")


with contextlib.ExitStack() as stack:
    near, far = (stack.enter_context(start(node)) for node in range(2))
    client = stack.enter_context(connect(near, timeout=120, **SHAPE))
    stack.enter_context(serving(far, 0, **SHAPE))
    for seed in range(2):
        with serving(far, 1, **SHAPE):
            for tokens in 1, 16, 300:  # In one message, pulled, and as several requests.
                check(client, seed, tokens)
    print(json.dumps(near.status()))
