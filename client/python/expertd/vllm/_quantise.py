"""Quantises the experts' input: before it travels if no scale spans rows, and else after."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.utils import moe_kernel_quantize_input
from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used

from .._formats import FORMATS

_FUSED_BLOCK = 128


def in_small_blocks(x: Tensor, quant: Any, swizzled: bool) -> dict[str, Any] | None:
    """The rows and format for NVFP4 or MXFP8, unless the experts want rows or scales padded."""
    if quant is None or quant.quant_dtype not in ("nvfp4", "mxfp8"):
        return None
    if x.shape[1] % max(4 * FORMATS[quant.quant_dtype].channels, quant.mx_alignment):
        return None
    return {
        "x": x,
        "quantise": quant.quant_dtype,
        # As vLLM's own kernel, which takes the first expert's for all.
        "global_scale": quant.a1_gscale.flatten()[:1] if quant.quant_dtype == "nvfp4" else None,
        "scale_order": "swizzled" if swizzled else "row_major",
    }


def for_dispatch(x: Tensor, quant: Any, column_major: bool, packed: bool = False) -> dict[str, Any]:
    """A dispatch's rows and their format. `packed` allows scales as UE8M0 bytes."""
    if quant is None or quant.quant_dtype != torch.float8_e4m3fn:
        return {"x": x}
    order = "column_major" if column_major else "row_major"
    if quant.is_block_quantized and quant.block_shape[1] == _FUSED_BLOCK:
        format = "fp8_ue8m0" if packed else "fp8_pow2" if is_deep_gemm_e8m0_used() else "fp8"
        return {"x": x, "quantise": format, "scale_order": order}
    if quant.per_act_token_quant and quant.a1_scale is None:
        return {"x": x, "quantise": "fp8_per_token", "scale_order": order}
    if quant.is_block_quantized or quant.per_act_token_quant:
        x, scales = moe_kernel_quantize_input(
            x, quant.a1_scale, quant.quant_dtype, quant.per_act_token_quant, quant.block_shape
        )
        return {"x": x, "scales": scales, "scale_order": order}
    return {"x": x}


def after_dispatch(rows: Tensor, quant: Any, scale: Tensor | None) -> tuple[Tensor, Tensor | None]:
    quantised: tuple[Tensor, Tensor | None] = moe_kernel_quantize_input(
        rows,
        quant.a1_gscale if quant.quant_dtype == "nvfp4" else scale,
        quant.quant_dtype,
        quant.per_act_token_quant,
        quant.block_shape,
        is_scale_swizzled=quant.is_scale_swizzled,
        mx_alignment=quant.mx_alignment,
    )
    return quantised
