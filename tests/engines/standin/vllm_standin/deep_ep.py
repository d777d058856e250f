"""Lets vLLM's own DeepEP back ends run on its CPU platform, on whatever `deep_ep` is."""

import torch
from vllm.distributed.device_communicators import all2all, cpu_communicator
from vllm.model_executor.layers.fused_moe import all2all_utils
from vllm.model_executor.layers.fused_moe.prepare_finalize import deepep_ht, deepep_ll, deepep_v2

from . import gpu_experts

MANAGERS = {
    "deepep_high_throughput": all2all.DeepEPHTAll2AllManager,
    "deepep_low_latency": all2all.DeepEPLLAll2AllManager,
    "deepep_v2": all2all.DeepEPV2All2AllManager,
}


def _global_ids(ids, totals, first, experts):
    """A Triton kernel in vLLM."""
    received = torch.arange(len(ids))[:, None] < totals[-1]
    return torch.where(received & (ids >= 0), ids + first, -1)


def install():
    gpu_experts.install()
    stock = cpu_communicator.CpuCommunicator.__init__

    def with_manager(self, *arguments, **keywords):
        stock(self, *arguments, **keywords)
        if self.use_all2all:
            self.all2all_manager = MANAGERS[self.all2all_backend](self.cpu_group)
            self.all2all_manager._gin_checked = True  # V2's probe allocates on "cuda".

    cpu_communicator.CpuCommunicator.__init__ = with_manager
    # vLLM imports these only on GPUs.
    all2all_utils.DeepEPHTPrepareAndFinalize = deepep_ht.DeepEPHTPrepareAndFinalize
    all2all_utils.DeepEPLLPrepareAndFinalize = deepep_ll.DeepEPLLPrepareAndFinalize
    all2all_utils.DEEPEP_QUANT_BLOCK_SHAPE = deepep_ll.DEEPEP_QUANT_BLOCK_SHAPE
    all2all_utils.DeepEPV2PrepareAndFinalize = deepep_v2.DeepEPV2PrepareAndFinalize
    deepep_v2._globalize_recv_topk_idx = _global_ids
    deepep_ll.DeepEPLLPrepareAndFinalize.SUPPORTED_HIDDEN_SIZES.insert(0, 256)
