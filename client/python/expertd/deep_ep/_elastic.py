"""V2's dispatch, for one shape.

A folded combine applies the weights that came with its dispatch, and V2's must not. So where rows
are expanded, or repeated with new weights, the weights travel as the rows of a narrow group.
"""

from typing import Any

import torch
from torch import Tensor

from .._arrays import round_up
from .._batch import Batch
from . import _transfer
from ._ep_handle import EPHandle, most_expanded_rows
from ._groups import Groups
from ._reservation import Reservation
from ._transfer import Route


class Elastic:
    def __init__(
        self,
        groups: Groups,
        reservation: Reservation,
        unfolded: bool,
        sms: int,
        hidden: int,
        dtype: Any,
        **shape: Any,
    ) -> None:
        self._groups, self._unfolded = groups, unfolded
        narrow = {"hidden": shape["top_k"], "dtype": "float32", "folded_only": True, **shape}
        self.rows = groups.add(
            reservation,
            "rows",
            sms=sms,
            leave=groups.bytes_of(**narrow),
            hidden=hidden,
            dtype=dtype,
            folded_only=not unfolded,
            **shape,
        )
        self._weights = groups.add(reservation, "weights", sms=sms, **narrow)

    def dispatch(
        self,
        rows: Tensor,
        scales: Tensor | None,
        ids: Tensor,
        weights: Tensor | None,
        *,
        expand: bool,
        blocks: bool,
        alignment: int,
        max_tokens: int,
        sms: int,
    ) -> tuple[Batch, Tensor | None, EPHandle]:
        group = self.rows
        capacity = group.ranks * max_tokens
        if expand:
            capacity = most_expanded_rows(group, max_tokens, alignment)
        batch, counts = _transfer.dispatch(
            group,
            rows,
            scales,
            ids,
            None if expand else weights,
            layout="by_expert" if expand else "by_token",
            capacity=None if blocks else capacity,
            alignment=alignment if expand else None,
        )
        route = Route(self._groups, group, batch, len(rows))
        counts = _transfer.align(counts, alignment)
        handle = EPHandle(route, ids, counts, alignment, max_tokens, sms)
        if not expand:
            return batch, None if weights is None else batch.weights, handle
        route.unfolded = self._unfolded
        return batch, self.send_weights(handle, weights), handle

    def send_weights(self, handle: EPHandle, weights: Tensor | None) -> Tensor | None:
        """The weights of the handle's rows. An expanded handle also learns each row's slot."""
        ids, route = handle.topk_idx, handle._route
        rows = ids.new_zeros(ids.shape, dtype=torch.float32) if weights is None else weights
        slots = torch.arange(ids.shape[1], dtype=torch.float32, device=ids.device)
        batch, _ = _transfer.dispatch(
            self._weights,
            rows,
            None,
            ids,
            slots.expand(ids.shape),
            layout=route.batch.layout,
            capacity=route.batch.capacity,
            alignment=handle.expert_alignment if handle.do_expand else None,
        )
        if not handle.do_expand:
            return batch.rows
        if route.slots is None:  # Gaps hold anything, so their slots are forced into range.
            route.slots = batch.weights.long().clamp_(0, ids.shape[1] - 1)
        return None if weights is None else batch.rows.gather(1, route.slots[:, None]).flatten()


def zero_gaps(handle: EPHandle, *tensors: Tensor | None) -> None:
    gaps = ~handle._covered()
    for tensor in tensors:
        if tensor is not None and tensor.numel():
            bits = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
            bits.view(len(gaps), -1).masked_fill_(gaps[:, None], 0)


def column_major(scales: Tensor) -> Tensor:
    """Each column starts at a multiple of 16 bytes, as TMA needs."""
    stride = round_up(len(scales), 4)
    return scales.new_empty((scales.shape[1], stride)).T[: len(scales)].copy_(scales)
