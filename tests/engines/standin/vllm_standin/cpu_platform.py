import importlib
import os

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

_LATE_IMPORTS = (
    "vllm.v1.worker.cpu_worker",
    "vllm.v1.worker.cpu.standalone_model_runner",
    "vllm.model_executor.layers.fused_moe.experts.fused_humming_moe",
)


class StandIn(CpuPlatform):
    simple_compile_backend = "eager"

    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # vLLM's runner without Triton is refused only on x86.

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def check_and_update_config(cls, config):
        super().check_and_update_config(config)
        config.compilation_config.custom_ops = ["none"]
        config.compilation_config.backend = "eager"  # Dynamo still traces; Inductor takes minutes.
        config.kernel_config.enable_jit_warmup = False
        if config.cache_config.kv_cache_memory_bytes is None:
            config.cache_config.kv_cache_memory_bytes = 512 << 20  # Or each rank asks for all.
        # Workers are forked with their imports done, which halves a start on two cores.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
        torch.cuda._is_in_bad_fork = lambda: False
        for name in _LATE_IMPORTS:
            importlib.import_module(name)

    @classmethod
    def pre_register_and_update(cls, parser=None):
        from vllm.model_executor.models import registry

        registry._run_in_subprocess = lambda work: work()  # It only keeps CUDA from starting.
