"""Usage: python vllm_layers.py MODEL SOCKET FORMAT...

Runs vLLM's own MoE layer through the plug-in on two workers, in each expert format, and prints a
line of JSON for each case and rank, with the worst token's error against a dense reference,
and the combines that were in place.

On the CPU, the formats are given to plain torch experts.
"""

import itertools
import json
import multiprocessing
import os
import sys
import threading
import traceback
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import vllm_combines
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import get_forward_context, set_forward_context
from vllm.platforms import current_platform
from vllm.v1.worker.worker_base import WorkerWrapperBase

RANKS, EXPERTS, INTERMEDIATE, MAX_TOKENS, BLOCK = 2, 7, 256, 64, 128
ON_GPU = current_platform.is_cuda()
DEVICE = "cuda" if ON_GPU else "cpu"
DTYPE = getattr(torch, os.environ.get("LAYER_DTYPE", "bfloat16" if ON_GPU else "float32"))
IN_PLACE_TOKENS = 16
FP8 = torch.float8_e4m3fn
LAYER_NUMBERS = itertools.count()


@dataclass(frozen=True)
class Case:
    name: str
    hidden: int = 384
    top_k: int = 3
    experts: int = EXPERTS
    scheme: str | None = None  # How FP8 activations are scaled.
    shared: bool = False
    weights_first: bool = False
    round_robin: bool = False
    backend: str = "triton"
    unreduced: bool = False
    pinned: bool = False  # The group says that its windows are in host memory.
    internode: bool = False


CASES = [
    Case("plain", hidden=224),
    Case("shared experts", shared=True),
    Case("weights on the input", top_k=1, weights_first=True),
    Case("round robin", round_robin=True),
]
if ON_GPU:
    CASES += [Case(f"FP8 by {way}", scheme=way) for way in ("block", "token", "tensor", "constant")]
    CASES += [Case("CUTLASS", scheme="token", backend="cutlass")]  # It takes no id -1.
# For the standard format on the CPU. A hidden size of its own gives a case its own group.
STANDIN_CASES = [
    Case("unreduced", unreduced=True),
    Case("host windows", hidden=192, pinned=True),
    Case("several nodes", hidden=160, internode=True),
]


class Halve(torch.nn.Module):
    def forward(self, x):
        return x / 2


def quantisation(scheme):
    from vllm.model_executor.layers.quantization import get_quantization_config

    if scheme == "token":
        floats = {"num_bits": 8, "type": "float", "symmetric": True}
        linear = {
            "targets": ["Linear"],
            "weights": {**floats, "strategy": "channel", "dynamic": False},
            "input_activations": {**floats, "strategy": "token", "dynamic": True},
        }
        described = {"format": "float-quantized", "config_groups": {"all": linear}, "ignore": []}
        return get_quantization_config("compressed-tensors").from_config(described)
    return scheme and get_quantization_config("fp8")(
        activation_scheme="static" if scheme == "constant" else "dynamic",
        weight_block_size=[BLOCK, BLOCK] if scheme == "block" else None,
    )


def stored(weight, scheme):
    """A matrix as a checkpoint has it, and the values that this stands for."""
    if scheme is None:
        return {"weight": weight.to(DTYPE)}, weight.to(DTYPE).float()
    if scheme == "block":
        scale = weight.view(len(weight) // BLOCK, BLOCK, -1, BLOCK).abs().amax((1, 3)) / 448
        spread = scale.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
    elif scheme == "token":
        scale = spread = weight.abs().amax(1, keepdim=True) / 448
    else:
        scale = spread = torch.tensor(0.5 / 448)  # vLLM would round again to make two equal.
    entries = {"weight": (weight / spread).to(FP8)}
    entries["weight_scale_inv" if scheme == "block" else "weight_scale"] = scale
    if scheme == "constant":
        entries["input_scale"] = torch.tensor(64 / 448)
    return entries, entries["weight"].float() * spread


class Layer:
    def __init__(self, case, worker):
        from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory

        from expertd.vllm._layers import adopt

        self.case, self.config = case, worker.vllm_config
        self.rank = self.config.parallel_config.data_parallel_rank
        self.config.kernel_config.moe_backend = case.backend if ON_GPU else "auto"
        strategy = "round_robin" if case.round_robin else "linear"
        self.config.parallel_config.expert_placement_strategy = strategy
        self.experts = case.experts + case.round_robin  # vLLM's tables for it need an even split.
        with torch.device(DEVICE):
            self.moe = FusedMoEFactory(
                self.experts,
                case.top_k,
                case.hidden,
                INTERMEDIATE,
                params_dtype=DTYPE,
                renormalize=False,
                num_expert_group=2 if case.round_robin else None,
                quant_config=quantisation(case.scheme),
                prefix=f"model.layers.{next(LAYER_NUMBERS)}.experts",
                apply_router_weight_on_input=case.weights_first,
                shared_experts=Halve() if case.shared else None,
            )
        assert self.moe.expert_placement_strategy == strategy
        if case.shared:
            self.moe.shared_experts.enable_dbo = True
        self.load()
        routed = self.moe.routed_experts
        routed.quant_method.process_weights_after_loading(routed)
        adopt(worker._expertd, [self.moe])
        self.kernel = routed.quant_method.moe_kernel
        if case.unreduced:
            from vllm_standin.gpu_experts import UnreducedExperts

            self.kernel.fused_experts.__class__ = UnreducedExperts

    def load(self):
        draws, hidden = torch.Generator().manual_seed(1), self.case.hidden
        shapes = dict.fromkeys(("gate", "up"), (INTERMEDIATE, hidden))
        self.weights, checkpoint = {}, []
        for expert in range(self.experts):
            for name, shape in (shapes | {"down": (hidden, INTERMEDIATE)}).items():
                weight = torch.randn(shape, generator=draws) / shape[1] ** 0.5
                entries, self.weights[expert, name] = stored(weight, self.case.scheme)
                checkpoint += [(f"{expert}.{name}_proj.{k}", v) for k, v in entries.items()]
        assert list(self.moe.load_weights(checkpoint))

    def inputs(self, tokens, seed):
        draws = torch.Generator().manual_seed(RANKS * seed + self.rank)
        x = torch.randn(tokens, self.case.hidden, generator=draws).to(DTYPE)
        logits = torch.rand(tokens, self.experts, generator=draws).argsort() / 4  # No ties.
        if seed % 3 == 2:
            logits[:, : self.experts // 2 + 1] -= 4  # All go to the last rank's experts.
        return x.to(DEVICE), logits.to(DEVICE)

    def error(self, result, x, logits):
        x, wanted = x.float().cpu(), torch.zeros(x.shape)
        weights, ids = logits.cpu().softmax(-1).topk(self.case.top_k)
        for expert in range(self.experts):
            weight = (weights * (ids == expert)).sum(1, keepdim=True)
            rows = x * weight if self.case.weights_first else x
            gate, up = (rows @ self.weights[expert, name].T for name in ("gate", "up"))
            y = (torch.nn.functional.silu(gate) * up) @ self.weights[expert, "down"].T
            wanted += y if self.case.weights_first else y * weight
        routed = wanted.norm(dim=1)
        wanted += x / 2 * self.case.shared
        errors = (result.float().cpu() - wanted).norm(dim=1) / routed
        return float(errors.nan_to_num(torch.inf).max())

    def step(self, counts):
        return set_forward_context(
            None,
            self.config,
            num_tokens=counts[self.rank],
            num_tokens_across_dp=torch.tensor(counts, dtype=torch.int32),
        )

    def whole(self, counts, x, logits):
        with self.step(counts):
            return self.moe(x, logits)

    def in_microbatches(self, counts, x, logits):
        """Two threads that take turns at the layer's hooks, as under --enable-dbo."""
        from vllm.v1.worker.ubatching import make_ubatch_contexts

        contexts = []
        for half in range(2):
            with self.step([(count + 1 - half) // 2 for count in counts]):
                contexts.append(get_forward_context())
        ready, results = threading.Barrier(3), [None, None]
        streams = torch.cuda.current_stream(), torch.cuda.Stream()
        turns = make_ubatch_contexts(2, *streams, contexts, ready, "dispatch-combine-overlap")

        @torch.inference_mode()
        def run(half):
            torch.cuda.set_stream(streams[0])  # Or vLLM makes one, which a capture forbids.
            with turns[half]:
                results[half] = self.moe(x.chunk(2)[half], logits.chunk(2)[half])

        threads = [threading.Thread(target=run, args=(half,)) for half in range(2)]
        for thread in threads:
            thread.start()
        ready.wait()
        turns[0].cpu_wait_event.set()
        for thread in threads:
            thread.join()
        return torch.cat(results)

    def eagerly(self, run, steps):
        for seed, counts in enumerate(steps):
            x, logits = self.inputs(counts[self.rank], seed)
            # What the experts' rows are given next holds NaN, as unused rows may.
            torch.full((1 << 20,), torch.nan, dtype=DTYPE, device=DEVICE)
            yield self.error(run(counts, x, logits), x, logits)

    def replayed(self, run):
        graphs = []
        for tokens in (MAX_TOKENS, 16, 2):
            inputs, graph = self.inputs(tokens, 0), torch.cuda.CUDAGraph()
            run([tokens] * RANKS, *inputs)
            with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
                graphs.append((graph, inputs, run([tokens] * RANKS, *inputs)))
        for seed in range(1, 4):
            for graph, inputs, result in graphs:
                for place, new in zip(inputs, self.inputs(len(result), seed), strict=True):
                    place.copy_(new)
                graph.replay()
                yield self.error(result, *inputs)

    def errors(self):
        """Each is computed as it is read."""
        uneven = [MAX_TOKENS, MAX_TOKENS], [1, 1], [MAX_TOKENS, MAX_TOKENS], [1, 37], [9, 2], [3, 3]
        ways = {
            "eager": self.eagerly(self.whole, uneven),
            "microbatches": self.eagerly(self.in_microbatches, ([MAX_TOKENS] * 2, [2, 2], [9, 30])),
        }
        if ON_GPU:
            ways["graph"] = self.replayed(self.whole)
            ways["graph of microbatches"] = self.replayed(self.in_microbatches)
        return ways


def make_layer(case: Case, worker: Any) -> Layer:
    import expertd
    from expertd.vllm import _manager

    manager = worker._expertd

    def join(*arguments, **keywords):
        group = expertd.join(*arguments, **keywords)
        group.host_windows |= case.pinned
        return group

    with (
        set_current_vllm_config(worker.vllm_config),
        mock.patch.object(
            _manager, "IN_PLACE_BYTES", IN_PLACE_TOKENS * case.hidden * DTYPE.itemsize
        ),
        mock.patch.object(manager, "internode", manager.internode or case.internode),
        mock.patch.object(_manager, "join", join),
    ):
        return Layer(case, worker)


def end_process(failure):
    traceback.print_exception(failure.exc_value)
    os._exit(1)


def configure(model: str, options: dict[str, str], ranks: int, tokens: int, **more: Any) -> Any:
    return EngineArgs(
        model=model,
        dtype=DTYPE,
        data_parallel_size=ranks,
        enable_expert_parallel=True,
        enforce_eager=True,
        max_model_len=MAX_TOKENS,
        max_num_batched_tokens=tokens,
        max_num_seqs=MAX_TOKENS,
        gpu_memory_utilization=0.05,
        additional_config={"expertd": options},
        **more,
    ).create_engine_config()


def start_worker(config: Any, rank: int) -> Any:
    parallel = config.parallel_config
    parallel.data_parallel_rank = parallel.data_parallel_index = rank
    wrapper = WorkerWrapperBase(rpc_rank=0)
    place = {"local_rank": 0, "rank": 0, "distributed_init_method": "unused with several engines"}
    wrapper.init_worker([{"vllm_config": config, **place}])
    wrapper.init_device()
    return wrapper.worker


@torch.inference_mode()
def run_rank(config, rank, format):
    worker = start_worker(config, rank)
    if not ON_GPU and format != "cpu":
        from vllm_standin.gpu_experts import give_to_the_plug_in

        give_to_the_plug_in(format)
    combines = []
    vllm_combines.watch(lambda *combine: combines.append(combine))
    threading.excepthook = end_process  # The other microbatch would wait for ever.
    for case in CASES + STANDIN_CASES * (not ON_GPU and format == "standard"):
        line = {"format": format, "case": case.name, "rank": rank}
        try:
            layer = make_layer(case, worker)
            parts = layer.kernel.prepare_finalize, layer.kernel.fused_experts
            line["classes"] = [type(part).__name__ for part in parts]
            line["errors"], line["in place"] = {}, {}
            for way, errors in layer.errors().items():
                combines.clear()
                line["errors"][way] = max(errors)
                line["in place"][way] = {rows: how for rows, how in combines if how != "copied"}
            worker._expertd.check()
        except Exception:
            line["raised"] = traceback.format_exc()
        os.write(1, f"\n{json.dumps(line)}\n".encode())
    worker._expertd.destroy()


def main(model, socket, *formats):
    for format in formats:
        options = {"socket": socket, "format": format if ON_GPU else "standard"}
        config = configure(model, options, RANKS, MAX_TOKENS, enable_dbo=ON_GPU)
        start = multiprocessing.get_context("spawn" if ON_GPU else "fork").Process
        ranks = [start(target=run_rank, args=(config, rank, format)) for rank in range(RANKS)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
