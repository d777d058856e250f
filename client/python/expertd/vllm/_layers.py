"""Makes vLLM's MoE layers choose expertd, and checks that they did."""

import functools
import sys
from collections.abc import Iterable
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import all2all_utils
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, FusedMoEParallelConfig
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.platforms import current_platform

from .._errors import UnsupportedError
from ._batched import ExpertdBatchedPrepareAndFinalize
from ._cpu import ExpertdCpuPrepareAndFinalize
from ._exchange import Exchange
from ._manager import Manager
from ._standard import ExpertdStandardPrepareAndFinalize

# Under a name that it does not know, vLLM pads nothing and picks no experts that route themselves.
_BACKEND = "expertd"
_FACTORY = "maybe_make_prepare_finalize"


@functools.cache
def install() -> None:
    """It changes only layers that are made while the expert-parallel group has our manager."""
    make_parallel = FusedMoEParallelConfig.make
    make_exchange = getattr(all2all_utils, _FACTORY)
    stock_format = FusedMoEConfig.activation_format.fget
    stock_tables = FusedMoEParallelConfig.needs_round_robin_routing_tables.fget

    def parallel_config(*arguments: Any, **keywords: Any) -> Any:
        made = make_parallel(*arguments, **keywords)
        if made.use_all2all_kernels and isinstance(all2all_utils.get_ep_all2all_manager(), Manager):
            made.all2all_backend = _BACKEND
        return made

    def activation_format(moe: Any) -> Any:
        ours = _is_ours(moe.moe_parallel_config)
        return _exchange_class(moe).activation_format if ours else stock_format(moe)

    def prepare_finalize(
        moe: Any, quant_config: Any, routing_tables: Any = None, *arguments: Any, **keywords: Any
    ) -> Any:
        if not _is_ours(moe.moe_parallel_config):
            return make_exchange(moe, quant_config, routing_tables, *arguments, **keywords)
        if keywords.get("use_monolithic"):
            raise UnsupportedError(
                "expertd cannot serve this model's experts, which do their own routing"
            )
        manager = all2all_utils.get_ep_all2all_manager()
        exchange = _exchange_class(moe)
        by_token = exchange is ExpertdStandardPrepareAndFinalize
        group = manager.group_for(moe, routing_tables is not None, by_token)
        return exchange(manager, group, manager.tag_for(moe))

    FusedMoEParallelConfig.make = staticmethod(parallel_config)
    FusedMoEParallelConfig.needs_round_robin_routing_tables = property(
        lambda parallel: _is_ours(parallel) or stock_tables(parallel)
    )
    FusedMoEConfig.activation_format = property(activation_format)
    for name, module in list(sys.modules.items()):  # Several import it by name.
        if name.startswith("vllm.") and vars(module).get(_FACTORY) is make_exchange:
            setattr(module, _FACTORY, prepare_finalize)


def _is_ours(parallel: Any) -> bool:
    return bool(parallel.all2all_backend == _BACKEND)


def _exchange_class(moe: Any) -> type[Exchange]:
    if current_platform.is_cpu():
        return ExpertdCpuPrepareAndFinalize
    batched = all2all_utils.get_ep_all2all_manager().options.format == "batched"
    if batched or moe.moe_backend == "batched_triton":
        return ExpertdBatchedPrepareAndFinalize
    return ExpertdStandardPrepareAndFinalize


def keep_from_compiler(runner: Any) -> None:
    """On a GPU, vLLM itself keeps the compiler from tracing into the layer."""
    if current_platform.is_cpu():
        ops, shared = torch.ops.vllm, runner.shared_experts is not None
        runner._forward_entry = ops.moe_forward_shared if shared else ops.moe_forward


def adopt(manager: Manager, modules: Iterable[Any]) -> None:
    """Call it with a worker's modules once their weights are loaded."""
    runners = [module for module in modules if isinstance(module, MoERunner)]
    for runner in runners:
        if not _is_ours(runner.moe_config.moe_parallel_config):
            continue  # The model keeps this layer whole on each rank.
        method = runner.routed_experts.quant_method
        if not isinstance(getattr(method.moe_kernel, "prepare_finalize", None), Exchange):
            raise UnsupportedError(
                f"expertd cannot serve {runner.layer_name}: {type(method).__name__} does not use "
                "vLLM's prepare and finalize steps"
            )
        keep_from_compiler(runner)
    manager.has_shared_experts = any(runner.shared_experts is not None for runner in runners)
