"""Usage: vllm_formats.py SOCKET. It runs under the engines' interpreter.

Compares the formats with vLLM's own references, in a dispatch and through the prepare steps. vLLM's
experts for them need a GPU that has FP4, so plain objects stand in for those.
"""

import os
import sys
from collections import defaultdict
from types import SimpleNamespace

import torch
import torch.distributed as dist
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.prepare_finalize import deepep_ll
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)
from vllm.model_executor.layers.quantization.utils import mxfp8_utils
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import (
    break_fp4_bytes,
    convert_swizzled_to_linear,
    ref_nvfp4_quant,
)

import expertd.deep_ep
from expertd.vllm._batched import ExpertdBatchedPrepareAndFinalize
from expertd.vllm._options import Options
from expertd.vllm._standard import ExpertdStandardPrepareAndFinalize

TOKENS, HIDDEN, EXPERTS, FP8 = 150, 2048, 2, torch.float8_e4m3fn
torch.manual_seed(0)
X = torch.randn(TOKENS, HIDDEN) * torch.logspace(-6, 2, TOKENS)[:, None]
X[3, :64] = X[4] = 0
X, SCALE = X.bfloat16(), torch.full((EXPERTS,), 41.5)
IDS, WEIGHTS = torch.ones(TOKENS, 1, dtype=torch.int64), torch.ones(TOKENS, 1)


def check_nvfp4(rows, scales, swizzled):
    wanted_rows, wanted_scales = ref_nvfp4_quant(X, SCALE[0], 16)
    assert (rows.dtype, scales.dtype) == (torch.uint8, FP8)
    assert torch.equal(break_fp4_bytes(rows, torch.float32), wanted_rows)
    if swizzled:
        scales = convert_swizzled_to_linear(scales, TOKENS, HIDDEN, 16)
    assert torch.equal(scales.float(), wanted_scales)


def check_mxfp8(rows, scales, swizzled):
    wanted_rows, wanted_scales = mxfp8_utils._mxfp8_e4m3_quantize_torch(X, swizzled)
    assert rows.dtype == FP8 and torch.equal(rows.float(), wanted_rows.float())
    used = torch.ones(TOKENS, HIDDEN // 32, dtype=torch.bool)
    used = mxfp8_utils.swizzle_mxfp8_scale(used, TOKENS, HIDDEN) if swizzled else used
    assert scales.dtype == torch.uint8 and torch.equal(scales[used], wanted_scales[used])


def check_for_a_masked_gemm(rows, scales, *_):
    assert (rows.shape, scales.shape) == (
        (EXPERTS, TOKENS, HIDDEN // 2),
        (32, 4, 2, 4, 32, EXPERTS),
    )
    check_nvfp4(rows[1], scales.permute(5, 2, 4, 0, 1, 3)[1].view(256, -1), True)


def prepare(step, quant):
    hook, receive = step.prepare_async(X, WEIGHTS, IDS, EXPERTS, None, False, quant)
    if hook:
        hook()
    return receive()


def main(socket):
    os.environ.update(VLLM_DEEPEPLL_NVFP4_DISPATCH="1", EXPERTD_SOCKET=socket)
    shape = {"experts": EXPERTS, "top_k": 1, "hidden": HIDDEN, "max_tokens": TOKENS}
    group = expertd.join("formats", rank=0, ranks=1, dtype="bfloat16", **shape)
    manager = SimpleNamespace(in_place_rows=defaultdict(tuple), has_shared_experts=False)
    manager.options = Options(quantise_combine="fp8")

    standard = ExpertdStandardPrepareAndFinalize(manager, group, 0)
    standard._no_expert, standard._clears, standard._capacity = -1, True, lambda: TOKENS
    for swizzled in (False, True):
        nvfp4 = FusedMoEQuantConfig.make("nvfp4", a1_gscale=SCALE, is_scale_swizzled=swizzled)
        check_nvfp4(*prepare(standard, nvfp4)[:2], swizzled)
        mxfp8 = FusedMoEQuantConfig.make("mxfp8", block_shape=[1, 32], is_scale_swizzled=swizzled)
        check_mxfp8(*prepare(standard, mxfp8)[:2], swizzled)

    rows, scales, *_ = prepare(standard, FusedMoEQuantConfig.make(FP8, per_act_token_quant=True))
    wanted = (X.float().abs().amax(1, True) / 448).clamp(min=1 / (448 * 512))
    assert torch.equal(scales, wanted) and torch.equal(rows.float(), (X / wanted).to(FP8).float())

    sums, rounded = torch.empty_like(X), group.dispatch(X, IDS, quantise="fp8_pow2")
    standard.finalize(sums, X, WEIGHTS, IDS, False, TopKWeightAndReduceNoOP())
    assert torch.equal(
        sums.float(), rounded.rows.float() * rounded.scales.repeat_interleave(128, 1)
    )

    experts = SimpleNamespace(
        finalize_weight_and_reduce_impl=TopKWeightAndReduceDelegate,
        supports_packed_ue8m0_act_scales=bool,
        use_deep_ep_ll_nvfp4_dispatch=False,
        quant_config=nvfp4,
        out_dtype=torch.bfloat16,
    )
    batched = ExpertdBatchedPrepareAndFinalize(manager, group, 0)
    batched.post_init_setup(experts)
    assert experts.use_deep_ep_ll_nvfp4_dispatch
    check_for_a_masked_gemm(*prepare(batched, nvfp4))

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    buffer = expertd.deep_ep.Buffer(dist.group.WORLD, 0, 64 << 20, True, device="cpu")
    check_for_a_masked_gemm(
        *prepare(deepep_ll.DeepEPLLPrepareAndFinalize(buffer, TOKENS, 1), nvfp4)
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
