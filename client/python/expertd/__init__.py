"""Dispatch tokens to experts and combine the results, through the node's expertd.

    with expertd.join("moe", rank=r, ranks=4, experts=16, top_k=4, hidden=64, max_tokens=128,
                      dtype="float32") as group:
        batch = group.dispatch(x, ids, weights)
        y = np.empty_like(batch.rows)
        for expert, start, n in zip(group.local_experts, batch.offsets, batch.counts):
            y[start:start + n] = ffn[expert](batch.rows[start:start + n])
        out = group.combine(y, batch)

`connect()` and `serve()` share experts among programs that each go at their own pace.
NumPy arrays or torch tensors go in, and the same kind comes out. Errors derive from `Error`.
`expertd.torch` has dispatch and combine with gradients, and for `torch.compile`.
"""

from ._batch import Batch
from ._errors import (
    BusyError,
    CapacityError,
    DaemonLostError,
    DeniedError,
    DeviceError,
    Error,
    InterruptError,
    InvalidError,
    MismatchError,
    NoDaemonError,
    NoMemoryError,
    OperatingSystemError,
    RankLostError,
    TimedOutError,
    UnansweredError,
    UnsupportedError,
)
from ._group import Group
from ._join import group_bytes, join
from ._local_daemon import LocalDaemon, local_daemon
from ._native import lib as _lib
from ._pending import Pending
from ._pool_client import PoolClient
from ._pool_join import connect, serve
from ._pool_server import PoolBatch, PoolServer
from ._timing import Timing

__version__: str = _lib.xpd_version().decode()

__all__ = [
    "Batch",
    "BusyError",
    "CapacityError",
    "DaemonLostError",
    "DeniedError",
    "DeviceError",
    "Error",
    "Group",
    "InterruptError",
    "InvalidError",
    "LocalDaemon",
    "MismatchError",
    "NoDaemonError",
    "NoMemoryError",
    "OperatingSystemError",
    "Pending",
    "PoolBatch",
    "PoolClient",
    "PoolServer",
    "RankLostError",
    "TimedOutError",
    "Timing",
    "UnansweredError",
    "UnsupportedError",
    "connect",
    "group_bytes",
    "join",
    "local_daemon",
    "serve",
]

# Tracebacks and help() then show the public names.
for _name in __all__:
    globals()[_name].__module__ = __name__
