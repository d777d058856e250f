"""vLLM's standard format: a row for each token, with global ids. The host never waits."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceContiguous,
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)

from .._batch import Batch
from . import _quantise
from ._exchange import Exchange, Prepared


class ExpertdStandardPrepareAndFinalize(Exchange):
    activation_format = mk.FusedMoEActivationFormat.Standard

    def post_init_setup(self, fused_experts: Any) -> None:
        quant = fused_experts.quant_config
        padded = fused_experts.activation_format() == mk.FusedMoEActivationFormat.PaddedStandard
        # Experts that take no -1 get one of another rank's, which their map leaves out.
        foreign = min(set(range(self.group.experts)).difference(self.group.local_experts))
        self._no_expert = -1 if padded else foreign
        # Unused rows hold anything, which would reach a scale that spans the tensor.
        self._clears = not padded or quant.act_scale_is_tensor_wide(quant.a1_scale)

    def topk_indices_dtype(self) -> Any:
        return torch.int64  # Indexing would convert narrower ones, in a kernel of its own.

    @functools.cached_property
    def _global_ids(self) -> Tensor:
        """Made at the first call, because sleep mode discards what is made with the weights."""
        ids = [*self.group.local_experts, self._no_expert]
        return torch.tensor(ids, dtype=torch.int32, device=self.group.device)

    def _capacity(self) -> int:
        """Every rank's tokens in this step, which is what vLLM's all-gather would bring."""
        metadata, ranks = get_forward_context().dp_metadata, self.group.ranks
        if metadata is None or metadata.local_sizes is None:
            return ranks * self.group.max_tokens
        # Without sequence parallelism, each tensor-parallel rank sends all its engine's tokens.
        return int(sum(metadata.local_sizes) * (ranks // len(metadata.local_sizes)))

    def _arguments(
        self, x: Tensor, ids: Tensor, weights: Tensor, quant: Any, weighted: bool
    ) -> dict[str, Any]:
        rows = _quantise.in_small_blocks(x, quant, bool(quant and quant.is_scale_swizzled))
        return {
            **(rows or _quantise.for_dispatch(x, quant, bool(quant and quant.is_scale_transposed))),
            "ids": ids,
            "weights": weights,
            "layout": "by_token",
            "capacity": self._capacity(),
        }

    def _receive(self, batch: Batch, quant: Any) -> Prepared:
        rows, scales = batch.rows, batch.scales
        if self._clears:
            unused = (batch.ids < 0).all(1, keepdim=True)
            rows.view(torch.uint8).masked_fill_(unused, 0)
            if scales is not None and scales.dtype is torch.float32:
                scales.masked_fill_(unused, 1)
        if scales is not None and quant.quant_dtype == "mxfp8" and quant.is_scale_swizzled:
            scales = scales.flatten()
        if quant is not None and scales is None:
            rows, scales = _quantise.after_dispatch(rows, quant, quant.a1_scale)
        # No counts, as after vLLM's all-gather: its CUTLASS experts refuse them in this format.
        return rows, scales, None, self._global_ids[batch.ids], batch.weights

    def _area(self, rows: int) -> Tensor | None:
        shape = rows, self.group.hidden
        return self.group.in_place(shape, kind="torch") if self._is_in_place(rows) else None

    def allocate_fused_expert_output(
        self, shape: tuple[int, ...], dtype: Any, device: Any, weight_and_reduce_impl: Any
    ) -> Tensor | None:
        is_final = isinstance(weight_and_reduce_impl, TopKWeightAndReduceNoOP)
        area = self._area(shape[0]) if is_final else None
        return area if area is not None and (area.shape, area.dtype) == (shape, dtype) else None

    def _answers(
        self, y: Tensor, weights: Tensor, ids: Tensor, weighted: bool, reducer: Any
    ) -> Tensor:
        area = self._area(len(ids))
        if not len(ids) or (area is not None and area.data_ptr() == y.data_ptr()):
            return y
        if isinstance(reducer, TopKWeightAndReduceDelegate):
            reducer = TopKWeightAndReduceContiguous()
        return reducer.apply(area, y, weights, ids, weighted)
