"""The low-latency groups of a buffer, one for each shape, and their masks."""

import time
from typing import Any

import torch

from .._arguments import integer
from .._errors import InvalidError, RankLostError, TimedOutError, UnsupportedError
from . import _inputs
from ._groups import Groups
from ._low_latency import LowLatency
from ._reservation import Reservation

Key = tuple[int, int, int, int, Any]  # In the order of _FIELDS.
_FIELDS = "max_tokens", "experts", "top_k", "hidden", "dtype"
_LEAST_READMIT_SECONDS = 5.0  # A short `mask_after` would leave no time to build a group.
_LEAST_REJOIN_SECONDS = 120.0
_NEWS_SECONDS = 1.0  # Each group hears of a death for itself.


class Shapes:
    def __init__(self, groups: Groups, reservation: Reservation, masks: bool) -> None:
        self._groups, self._reservation = groups, reservation
        self.joined: dict[Key, LowLatency] = {}
        # Every collect writes it, so a query in the stream or in a graph sees what they lacked.
        self._lacking = None
        if masks:
            with torch.inference_mode(False):
                self._lacking = torch.zeros(groups.ranks, dtype=torch.int32, device=groups.device)

    def get(self, key: Key) -> LowLatency:
        if key not in self.joined:
            shape: dict[str, Any] = dict(zip(_FIELDS, key, strict=True))
            masks = self._lacking is not None
            group = self._groups.add(self._reservation, "low-latency", masks=masks, **shape)
            self.joined[key] = LowLatency(self._groups, group, self._lacking)
        return self.joined[key]

    def _require_masks(self) -> Any:
        self._groups.require_open()
        if self._lacking is None:
            raise InvalidError("masks need a buffer with enable_shrink=True")
        return self._lacking

    def _masked(self) -> set[int]:
        return {rank for mode in self.joined.values() for rank in mode.group.masked}

    def update_mask(self, rank: Any, mask: bool) -> None:
        self._require_masks()
        rank = integer("rank_to_mask", rank, 0, self._groups.ranks - 1)
        if not mask:
            if rank in self._masked():
                raise UnsupportedError(
                    f"mask=False cannot take back rank {rank} alone: every rank, that one too, "
                    "must call low_latency_clean_mask_buffer()"
                )
            return
        if not self.joined:
            raise UnsupportedError("no rank can be masked before the first low_latency_dispatch()")
        for mode in self.joined.values():
            mode.group.mask(rank)

    def query_mask(self, status: Any) -> None:
        lacking, groups = self._require_masks(), self._groups
        _inputs.require_output("mask_status", status, groups.device, torch.int32, (groups.ranks,))
        groups.streams.follow()
        status.copy_(lacking)
        if not groups.where.capturing():
            for rank in self._masked():
                status[rank].fill_(1)

    def _may_return(self, masked: tuple[int, ...]) -> bool:
        """Whether any of these ranks still has its process."""
        deadline = time.monotonic() + _NEWS_SECONDS
        while not set(masked) <= set(self._groups.first.masked):
            if time.monotonic() > deadline:
                return True
            time.sleep(0.005)
        return False

    def clean_mask(self) -> None:
        """Survivors readmit, while each masked rank that lives joins as its own replacement."""
        lacking, groups = self._require_masks(), self._groups
        if groups.where.capturing():
            raise InvalidError("low_latency_clean_mask_buffer() cannot be captured")
        groups.streams.follow()
        groups.first.check()  # If this rank has lost that group, nobody waits for it.
        timeout = max(groups.mask_after or 0, _LEAST_READMIT_SECONDS)
        for key, mode in self.joined.items():
            try:
                mode.group.wait()
                if self._may_return(mode.group.masked):
                    mode.group.readmit(absent=groups.first.masked, timeout=timeout)
            except RankLostError:
                if not _has_failed(mode):
                    raise
                mode.group.close()
                shape: dict[str, Any] = dict(zip(_FIELDS, key, strict=True))
                group = groups.join(
                    mode.group.name,
                    groups.mask_after,
                    join_timeout=max(timeout, _LEAST_REJOIN_SECONDS),
                    **shape,
                )
                self.joined[key] = LowLatency(groups, group, lacking)
            except TimedOutError:
                return  # A rank has not come back, so the masks stay and a query says so.
        lacking.zero_()


def _has_failed(mode: LowLatency) -> bool:
    try:
        mode.group.check()
    except RankLostError:
        return True
    return False
