"""vLLM's batched format: `[local experts, ranks * max tokens, hidden]`, with a count for each."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceDelegate
from vllm.model_executor.layers.fused_moe.utils import (
    masked_amax_scale,
    normalize_batched_scales_shape,
)

from .._batch import Batch
from .._errors import UnsupportedError
from .._formats import as_tiles
from . import _quantise
from ._exchange import Exchange, Prepared

_QUANTISED_BY_EXPERTS = "nvfp4", "mxfp8"


class ExpertdBatchedPrepareAndFinalize(Exchange):
    activation_format = mk.FusedMoEActivationFormat.BatchedExperts

    def post_init_setup(self, fused_experts: Any) -> None:
        reducer = fused_experts.finalize_weight_and_reduce_impl()
        if not isinstance(reducer, TopKWeightAndReduceDelegate):
            name = type(fused_experts).__name__
            raise UnsupportedError(f"expertd cannot serve {name}, which applies its own weights")
        self._packed = bool(fused_experts.supports_packed_ue8m0_act_scales())
        # FlashInfer's experts heed this switch only with DeepEP, and then answer in BF16.
        self._sends_nvfp4 = bool(
            envs.VLLM_DEEPEPLL_NVFP4_DISPATCH
            and hasattr(fused_experts, "use_deep_ep_ll_nvfp4_dispatch")
            and fused_experts.quant_config.quant_dtype == "nvfp4"
            and fused_experts.out_dtype is torch.bfloat16
            and self.group.hidden % 64 == 0
        )
        if self._sends_nvfp4:
            fused_experts.use_deep_ep_ll_nvfp4_dispatch = True

    def max_num_tokens_per_rank(self) -> int:
        return self.group.max_tokens

    def _arguments(
        self, x: Tensor, ids: Tensor, weights: Tensor, quant: Any, weighted: bool
    ) -> dict[str, Any]:
        by_block = bool(quant and quant.is_block_quantized)
        rows = self._sends_nvfp4 and _quantise.in_small_blocks(x, quant, True)
        return {
            **(rows or _quantise.for_dispatch(x, quant, by_block, self._packed)),
            "ids": ids,
            "weights": None if weighted else weights,
            "layout": "by_expert_padded",
            "capacity": self.group.ranks * self.group.max_tokens,
        }

    def _receive(self, batch: Batch, quant: Any) -> Prepared:
        rows, scales = batch.rows, batch.scales
        if self._sends_nvfp4 and scales is not None:
            scales = scales.as_strided(*as_tiles(*scales.shape))
        if quant is not None and scales is None and quant.quant_dtype not in _QUANTISED_BY_EXPERTS:
            flat, scale = rows.flatten(0, 1), quant.a1_scale
            if quant.act_scale_is_tensor_wide(scale):
                used = {"expert_num_tokens": batch.counts, "rows_per_expert": batch.capacity}
                scale = masked_amax_scale(flat, quant.quant_dtype, **used)
            flat, scales = _quantise.after_dispatch(flat, quant, scale)
            rows, scales = flat.view(rows.shape), normalize_batched_scales_shape(scales, len(rows))
        return rows, scales, mk.ExpertTokensMetadata(batch.counts, None), None, None
