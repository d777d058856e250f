"""The masks of a buffer with `enable_shrink`, and taking ranks back."""

import contextlib
import time
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._arguments import integer
from .._errors import InvalidError, RankLostError, TimedOutError, UnsupportedError
from . import _inputs
from ._transport import Transport

_LEAST_READMIT_SECONDS = 5.0  # A short `mask_after` would leave no time to build a group.
_LEAST_REJOIN_SECONDS = 120.0
_NEWS_SECONDS = 1.0  # A rank may be masked a moment before it is known to have departed.


def require_masks(transport: Transport) -> Tensor:
    transport.require_open()
    if transport.lacking is None:
        raise InvalidError("masks need a buffer with enable_shrink=True")
    return transport.lacking


def update(transport: Transport, rank: Any, mask: bool) -> None:
    require_masks(transport)
    rank = integer("rank_to_mask", rank, 0, transport.ranks - 1)
    if mask:
        transport.group.mask(rank)
    elif rank in transport.group.masked:
        raise UnsupportedError(
            f"mask=False cannot take back rank {rank} alone: every rank, that one too, "
            "must call low_latency_clean_mask_buffer()"
        )


def query(transport: Transport, status: Any) -> None:
    lacking = require_masks(transport)
    _inputs.require_output("mask_status", status, transport.device, torch.int32, (transport.ranks,))
    transport.streams.follow()
    status.copy_(lacking)
    if not transport.where.capturing():
        for rank in transport.group.masked:
            status[rank].fill_(1)


def _settle(transport: Transport, call: str, timeout: float | None) -> bool:
    """Ends this rank's work. One that is masked joins again instead, and returns False."""
    lacking = require_masks(transport)
    if transport.where.capturing():
        raise InvalidError(f"{call}() cannot be captured")
    transport.streams.follow()
    try:
        transport.run_hooks()
        transport.group.wait()
    except RankLostError:
        transport.join(max(timeout or 0, _LEAST_REJOIN_SECONDS))
        lacking.zero_()
        return False
    return True


def _may_any_return(transport: Transport) -> bool:
    deadline = time.monotonic() + _NEWS_SECONDS
    while not set(transport.group.masked) <= set(transport.group.departed):
        if time.monotonic() > deadline:
            return True
        time.sleep(0.005)
    return False


def clean(transport: Transport) -> None:
    """Survivors readmit, while each masked rank that lives joins as its own replacement."""
    timeout = max(transport.mask_after or 0, _LEAST_READMIT_SECONDS)
    if not _settle(transport, "low_latency_clean_mask_buffer", timeout):
        return
    with contextlib.suppress(TimedOutError):  # The masks then stay, and a query says so.
        if _may_any_return(transport):
            transport.group.readmit(absent=transport.group.departed, timeout=timeout)
        require_masks(transport).zero_()


def readmit(transport: Transport, absent: Iterable[int], timeout: float | None) -> None:
    if _settle(transport, "readmit", timeout):
        transport.group.readmit(absent=absent, timeout=timeout)
        require_masks(transport).zero_()
