"""Rows for vLLM's CPU experts, which ignore the expert map and take no id -1."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask

from .._batch import Batch
from . import _quantise
from ._exchange import Exchange, Prepared


class ExpertdCpuPrepareAndFinalize(Exchange):
    """Each choice becomes a token of its own, with one local expert of weight 1."""

    activation_format = mk.FusedMoEActivationFormat.Standard

    def _arguments(
        self, x: Tensor, ids: Tensor, weights: Tensor, quant: Any, weighted: bool
    ) -> dict[str, Any]:
        # An idle rank runs a made-up token, which only the GPU's routers leave out.
        padding = get_moe_padding_mask(len(x))
        if padding is not None and len(padding) and padding.numpy()[0]:
            ids = torch.full_like(ids, -1)
        return {"x": x, "ids": ids, "weights": None if weighted else weights}

    def _receive(self, batch: Batch, quant: Any) -> Prepared:
        ids = torch.repeat_interleave(batch.counts, output_size=batch.capacity).view(-1, 1)
        rows, scales = batch.rows, None
        if quant is not None and len(rows):
            rows, scales = _quantise.after_dispatch(rows, quant, quant.a1_scale)
        return rows, scales, None, ids, torch.ones(ids.shape, dtype=torch.float32)
