"""Runs SGLang's own dispatchers on the CPU, under the engines' interpreter.

It imports SGLang once. For each line of JSON that it reads it forks that case's ranks, and then
writes their exit statuses to a descriptor.
Only SGLang's CUDA probes and its FP8 kernel are stood in for.
"""

import json
import os
import signal
import sys
import traceback
from types import SimpleNamespace

import torch
import torch.distributed as dist
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.dp_attention import set_is_extend_in_batch
from sglang.srt.layers.moe.token_dispatcher import deepep, deepep_v2
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import DeepEPMode, initialize_moe_config
from sglang.srt.runtime_context import get_context

LOCAL, TOP_K, HIDDEN, MAX_TOKENS = 3, 4, 512, 16
BLOCK, ALIGNMENT, FP8 = 128, 128, torch.float8_e4m3fn
GLOBAL_SCALE, FP4 = torch.tensor(300.0), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def quantise(x, block, column_major_scales=False, scale_tma_aligned=False, scale_ue8m0=False):
    """By the rules of DeepEP's interface, which the low-latency dispatch must follow too."""
    blocks = x.float().unflatten(1, (-1, block))
    largest = blocks.abs().amax(2).clamp(min=1e-4)
    scales = largest * torch.tensor(1 / 448)
    factors = torch.tensor(448.0) / largest
    if scale_ue8m0:
        powers = scales.double().log2().ceil()
        factors, scales = (2**-powers).float(), (powers + 127).to(torch.uint8).view(torch.int32)
    rows = (blocks * factors[..., None]).clamp(-448, 448).to(FP8).flatten(1)
    return rows, scales.T.contiguous().T if column_major_scales else scales


def through_nvfp4(x):
    blocks = x.float().unflatten(1, (-1, 16))
    scales = (GLOBAL_SCALE * (blocks.abs().amax(2, True) * (1 / 6))).to(FP8).float()
    scaled = blocks * (1 / (scales * (1 / GLOBAL_SCALE)))
    even_first = FP4[[0, 2, 4, 6, 1, 3, 5, 7]].double()
    nearest = even_first[(scaled.abs()[..., None] - even_first).abs().argmin(3)]
    return (nearest * scaled.sign() * scales / GLOBAL_SCALE).flatten(1)


def dequantise(rows, scales):
    if scales is None:
        assert rows.dtype == torch.bfloat16
        return rows.double()
    if rows.dtype == torch.uint8:  # Experts come last, and scales in tiles.
        codes = torch.stack([rows & 15, rows >> 4], 2).flatten(1, 2).permute(2, 0, 1).long()
        scales = scales.double().permute(5, 2, 1, 0, 4, 3).flatten(1, 3).flatten(2)[:, : len(rows)]
        return torch.cat([FP4, -FP4])[codes] * scales.repeat_interleave(16, -1) / GLOBAL_SCALE
    assert rows.dtype == FP8
    if scales.dtype == torch.int32:
        shifts = torch.arange(0, 32, 8)
        scales = 2.0 ** ((scales[..., None] >> shifts & 255).flatten(-2).double() - 127)
    return rows.double() * scales.double().repeat_interleave(BLOCK, -1)


class Layer:
    """Every rank knows all the experts, so that it can compute its own tokens densely."""

    def __init__(self, case):
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        self.experts, self.first = LOCAL * self.ranks, LOCAL * self.rank
        self.fp8, self.ue8m0 = case["rows"] in ("fp8", "ue8m0"), case["rows"] == "ue8m0"
        self.nvfp4 = case["rows"] == "nvfp4"
        seeded = torch.Generator().manual_seed(0)
        self.matrices = torch.randn(self.experts, HIDDEN, HIDDEN, generator=seeded).double() / 16

    def batch(self, seed, most):
        """Ranks differ in their tokens, and each is idle in its turn."""
        seeded = torch.Generator().manual_seed(seed * self.ranks + self.rank)
        tokens = [most, 0, most // 2 + 1][(self.rank + seed) % 3]
        x = torch.randn(tokens, HIDDEN, generator=seeded).bfloat16()
        logits = torch.randn(tokens, self.experts, generator=seeded)
        weights, ids = logits.softmax(1).topk(TOP_K)
        ids[3:4, 1:] = -1  # As SGLang marks padding.
        return x, StandardTopKOutput(weights, ids.int(), logits)

    def expert(self, local, rows):
        return torch.tanh(rows @ self.matrices[self.first + local])

    def check(self, x, choices, combined):
        rows = dequantise(*quantise(x, BLOCK, scale_ue8m0=self.ue8m0)) if self.fp8 else x.double()
        rows = through_nvfp4(x) if self.nvfp4 else rows
        outputs = torch.tanh(torch.einsum("th,ehk->tek", rows, self.matrices))
        ids = choices.topk_ids.long()
        terms = outputs[torch.arange(len(x))[:, None], ids]
        terms *= (choices.topk_weights * (ids >= 0))[..., None]
        assert (combined.dtype, combined.shape) == (torch.bfloat16, x.shape)
        # BF16 rounds an expert's output, a rank's partial sum and the total.
        assert ((combined - terms.sum(1)).abs() <= 3 * 2**-8 * terms.abs().sum(1) + 1e-6).all()

    def by_token(self, got):
        rows = dequantise(got.hidden_states, got.hidden_states_scale)
        sums = torch.zeros_like(rows)
        for local in range(LOCAL):
            weights = (got.topk_weights * (got.topk_ids == local)).sum(1, keepdim=True)
            sums += weights * self.expert(local, rows)
        return sums.bfloat16()

    def answer(self, got):
        """What SGLang's expert kernels give its combine. Rows that they skip are NaN."""
        if isinstance(got, deepep.DeepEPNormalDispatchOutput):
            counts = [int((got.topk_ids == local).sum()) for local in range(LOCAL)]
            aligned = [-(-count // ALIGNMENT) * ALIGNMENT for count in counts]
            assert got.num_recv_tokens_per_expert == aligned
            sums = self.by_token(got)
            return deepep.DeepEPNormalCombineInput(sums, got.topk_ids, got.topk_weights)
        if isinstance(got, deepep_v2.DeepEPv2DispatchOutput) and not got.is_expanded:
            return deepep_v2.DeepEPv2CombineInput(self.by_token(got), got.topk_weights)
        rows = dequantise(got.hidden_states, got.hidden_states_scale)
        out = torch.full(rows.shape, torch.nan, dtype=torch.bfloat16)
        if isinstance(got, deepep.DeepEPLLDispatchOutput):
            for local, count in enumerate(got.masked_m.tolist()):
                out[local, :count] = self.expert(local, rows[local, :count])
            return deepep.DeepEPLLCombineInput(out, got.topk_ids, got.topk_weights)
        start = 0
        for local, end in enumerate(got.psum_num_recv_tokens_per_expert.tolist()):
            out[start:end] = self.expert(local, rows[start:end]) * got.topk_weights[start:end, None]
            start = -(-end // ALIGNMENT) * ALIGNMENT
        return deepep_v2.DeepEPv2CombineInput(out, got.topk_weights)


def make_dispatcher(case, layer):
    shape = {
        "group": dist.group.WORLD,
        "router_topk": TOP_K,
        "num_experts": layer.experts,
        "num_local_experts": LOCAL,
        "hidden_size": HIDDEN,
        "params_dtype": torch.bfloat16,
    }
    if case["mode"] == "v2":
        return deepep_v2.DeepEPv2Dispatcher(**shape, use_fp8_dispatch=layer.fp8)
    return deepep.DeepEPDispatcher(
        **shape,
        deepep_mode=DeepEPMode(case["mode"]),
        async_finish=case["overlap"],
        return_recv_hook=case["overlap"],
    )


def in_two_batches(dispatchers, layer, batches):
    """As under --enable-two-batch-overlap: both are sent before either is received."""
    for dispatcher, batch in zip(dispatchers, batches, strict=True):
        dispatcher.dispatch_a(*batch)
    for dispatcher in dispatchers:
        dispatcher.combine_a(layer.answer(dispatcher.dispatch_b()))
    return [dispatcher.combine_b() for dispatcher in dispatchers]


def configure(case):
    os.environ["SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK"] = str(MAX_TOKENS)
    os.environ["SGLANG_DEEPEP_V2_NUM_MAX_DISPATCH_TOKENS_PER_RANK"] = str(MAX_TOKENS)
    tuning = {"num_sms": 24, "num_max_nvl_chunked_send_tokens": 16}
    tuned = json.dumps({"normal_dispatch": tuning, "normal_combine": tuning})
    get_context().override_server_args(
        served_model_name=case["model"],
        deepep_dispatcher_output_dtype="fp8" if case["rows"] == "ue8m0" else case["rows"],
        deepep_config=tuned if case["overlap"] else None,
    ).install()
    initialize_moe_config()
    torch.cuda.get_device_properties = lambda device: SimpleNamespace(multi_processor_count=40)
    deepep._is_mnnvl_fabric_supported = lambda: case["overlap"]
    deepep.sglang_per_token_group_quant_fp8 = deepep_v2.sglang_per_token_group_quant_fp8 = quantise
    deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM = True
    deep_gemm_wrapper.DEEPGEMM_BLACKWELL = case["rows"] == "ue8m0"
    deep_gemm_wrapper.DEEPGEMM_SCALE_UE8M0 = case["rows"] == "ue8m0"


def serve(case, rank):
    os.environ["EXPERTD_SOCKET"] = case["sockets"][rank]
    ranks = len(case["sockets"])
    dist.init_process_group("gloo", f"file://{case['store']}", rank=rank, world_size=ranks)
    configure(case)
    layer = Layer(case)
    dispatchers = [make_dispatcher(case, layer) for _ in range(2 if case["overlap"] else 1)]
    for dispatcher in dispatchers * layer.nvfp4:
        dispatcher.set_quant_config({"input_global_scale": GLOBAL_SCALE})
    dispatchers[0].prebuild()
    for step, prefill in enumerate([True, False, False, True, True, False]):
        set_is_extend_in_batch(prefill)
        unlimited = case["mode"] == "normal" or (case["mode"] == "auto" and prefill)
        most = 10 * MAX_TOKENS if unlimited else MAX_TOKENS
        batches = [layer.batch(step + 10 * number, most) for number in range(len(dispatchers))]
        if case["overlap"]:
            results = in_two_batches(dispatchers, layer, batches)
        else:
            results = [dispatchers[0].combine(layer.answer(dispatchers[0].dispatch(*batches[0])))]
        for batch, combined in zip(batches, results, strict=True):
            layer.check(*batch, combined)


def fork(case, rank):
    if pid := os.fork():
        return pid
    try:
        signal.alarm(case["seconds"])
        with torch.inference_mode():
            serve(case, rank)
        os._exit(0)  # SGLang never destroys its buffer.
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def main():
    assert deepep.use_deepep, deepep._deepep_import_error
    assert deepep_v2.use_deepep_v2, deepep_v2._deepep_v2_import_error
    with get_context().override_server_args():  # It imports much, which each rank would repeat.
        initialize_moe_config()
    with open(int(sys.argv[1]), "w") as replies:
        for line in sys.stdin:
            case = json.loads(line)
            pids = [fork(case, rank) for rank in range(len(case["sockets"]))]
            statuses = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
            print(json.dumps(statuses), file=replies, flush=True)
    os._exit(0)  # Unloading SGLang takes seconds.


if __name__ == "__main__":
    main()
