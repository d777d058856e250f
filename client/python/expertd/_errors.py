"""One exception for each status of the C API."""

from typing import Any


class Error(Exception):
    """The base of every error that expertd raises. `status` is the C API's word for it."""

    status = "unknown"


class InvalidError(Error, ValueError):
    """A bad argument, or one past a limit. The group goes on, after `Group.retry()`."""

    status = "invalid"


class BusyError(Error):
    """A slot, a rank's number or a batch is in use. Nothing was sent."""

    status = "busy"


class NoMemoryError(Error, MemoryError):
    """Out of memory, buffers or handles."""

    status = "no_memory"


class UnsupportedError(Error):
    """This build, daemon or machine cannot do it."""

    status = "unsupported"


class NoDaemonError(Error):
    """Nothing answers on the socket."""

    status = "no_daemon"


class CapacityError(Error):
    """A dispatch's output was too small, and the rows past it were dropped. The group goes on.

    If a dispatch raised this, `batch` holds what fitted. The other ranks expect its combine.
    That raises this too, on each rank that had sent such a row, and `out` then holds its result:
    those rows' tokens are NaN.
    """

    status = "capacity"
    batch: Any = None
    out: Any = None


class MismatchError(Error):
    """Ranks disagree on the group or on an operation."""

    status = "mismatch"


class TimedOutError(Error):
    """A rank was waited for longer than the group allows."""

    status = "timeout"


class RankLostError(Error):
    """A rank died, failed or left."""

    status = "rank_lost"


class DaemonLostError(Error):
    """The daemon has gone."""

    status = "daemon_lost"


class InterruptError(Error):
    """An earlier call was interrupted, which failed the group."""

    status = "interrupted"


class DeviceError(Error):
    """CUDA reported an error."""

    status = "device"


class OperatingSystemError(Error):
    """The operating system reported an error."""

    status = "system"


class DeniedError(Error):
    """The socket's tenant may not do that, or the secret is wrong."""

    status = "denied"


class UnansweredError(Error):
    """Two of a pool's servers crashed while they held one request alone. The client goes on.

    On the CPU, `out` holds the call's result, in which that request's tokens are NaN.
    """

    status = "unanswered"
    out: Any = None


# A call that raises one of these has run, and left NaNs.
LEAVE_NANS = CapacityError, UnansweredError

_BY_STATUS = {kind.status: kind for kind in Error.__subclasses__()}


def from_status(status: str, message: str) -> Error:
    """The exception for a status word, even one that is newer than this package."""
    error = _BY_STATUS.get(status, Error)(message)
    error.status = status
    return error
