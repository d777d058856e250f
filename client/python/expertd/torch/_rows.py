"""Which rows of a dispatch are in use. Nothing here waits for a GPU, so all can be captured."""

import torch
from torch import Tensor

from .._batch import Batch


def unused(batch: Batch) -> Tensor:
    """True for each row that no count covers."""
    shape = batch.sources.shape
    row = torch.arange(shape.numel(), dtype=torch.int32, device=batch.sources.device)
    if batch.layout == "by_token":
        return row >= batch.source_counts.sum()
    # A row is in use if more experts have begun by then than have ended.
    begun = torch.searchsorted(batch.offsets, row, right=True)
    ended = torch.searchsorted(batch.offsets + batch.counts, row, right=True)
    return (begun == ended).view(shape)


def clear(array: Tensor, rows: Tensor, value: int = 0) -> Tensor:
    """Overwrites some rows in place. Unwritten ones may be NaN, which no zero would cancel."""
    return array.masked_fill_(rows if array.dim() == rows.dim() else rows.unsqueeze(-1), value)
