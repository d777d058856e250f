"""MoE layers that have no routed experts, and send their tokens to a pool."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.models.utils import extract_layer_index

from .._checkpoint import files_of, fingerprint
from .._errors import Error, UnsupportedError
from .._pool_client import PoolClient
from .._pool_join import connect
from ._layers import keep_from_compiler
from ._options import Options

logger = init_logger("vllm.expertd")  # Only names below "vllm" reach its log.

REQUEST_TOKENS = 512  # A longer step is several requests, so that memory does not grow with it.


def _skip_weight(*_: Any, return_success: bool = False, **__: Any) -> bool | None:
    return True if return_success else None


class PoolMethod(FusedMoEMethodBase):  # type: ignore[misc]
    """It takes the place of the method that would make, load and run a layer's experts."""

    def __init__(self, moe: Any, pool: "Pool", layer: int) -> None:
        super().__init__(moe)
        self._pool, self._layer = pool, layer

    def create_weights(self, layer: Any, **_: Any) -> None:
        """Models' loaders look these up by name, so they exist, and are empty."""
        for name in "w13_weight", "w2_weight", "w13_bias", "w2_bias":
            empty = torch.nn.Parameter(torch.empty(0, 0, 0), requires_grad=False)
            empty.weight_loader = _skip_weight
            layer.register_parameter(name, empty)

    def maybe_roundup_sizes(self, hidden: int, intermediate: int, *_: Any) -> tuple[int, int]:
        return hidden, intermediate

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any) -> Tensor:
        client = self._pool.client
        assert client is not None
        if self.moe.tp_size == 1:
            return client.run(x, topk_ids, topk_weights.float(), tag=self._layer)
        # Tensor-parallel ranks have the same tokens, and vLLM sums their results.
        size, out = -(-len(x) // self.moe.tp_size), x.new_zeros(x.shape)
        own = slice(self.moe.tp_rank * size, (self.moe.tp_rank + 1) * size)
        client.run(x[own], topk_ids[own], topk_weights[own].float(), tag=self._layer, out=out[own])
        return out


class Pool:
    """A worker's client. Layers that are made from now on use it."""

    def __init__(self, config: Any, device: Any, options: Options) -> None:
        self._config, self._device, self._options = config, device, options
        self.client: PoolClient | None = None

        def choose_method(layer: Any, prefix: str, _: Any, moe: Any) -> PoolMethod:
            if (
                layer.apply_router_weight_on_input
                or layer.expert_map_manager.num_fused_shared_experts
            ):
                raise UnsupportedError(
                    f"a pool cannot run {prefix}, which has more than routed experts' sums"
                )
            return PoolMethod(moe, self, extract_layer_index(prefix))

        RoutedExperts._get_quant_method = choose_method

    def adopt(self, modules: Iterable[Any]) -> None:
        """Call it with a worker's modules once their weights are loaded."""
        runners = [module for module in modules if isinstance(module, MoERunner)]
        for runner in runners:
            if not isinstance(runner.routed_experts.quant_method, PoolMethod):
                raise UnsupportedError(
                    f"a pool cannot run {runner.layer_name}, whose experts are the model's own kind"
                )
            keep_from_compiler(runner)
        if runners:
            self.client = self._connect(runners[0].moe_config)

    def _connect(self, moe: Any) -> PoolClient:
        model, options = self._config.model_config, self._options
        assert options.pool is not None
        identity = options.model_id or fingerprint(
            model.hf_config.model_type,
            files_of(model.model, model.revision, self._config.load_config.download_dir),
        )
        logger.info("expertd: waiting for a server of %s in pool %s", identity, options.pool)
        client = connect(
            options.pool,
            model=identity,
            experts=moe.num_experts,
            top_k=moe.experts_per_token,
            hidden=moe.hidden_dim,
            max_tokens=min(moe.max_num_tokens, REQUEST_TOKENS),
            dtype=moe.in_dtype,
            device=self._device,
            socket=options.socket,
            priority=options.priority,
            memory_budget=options.memory_budget,
            self_contained_graphs=True,  # vLLM captures a graph for each layer and batch size.
        )
        logger.info("expertd: a client of pool %s, which has %d shards", client.name, client.shards)
        return client

    @property
    def joined(self) -> bool:
        return self.client is not None

    def check(self) -> None:
        if self.client is not None:
            self.client.check()

    def destroy(self) -> None:
        try:
            if self.client is not None:
                self.client.close()
        except Error as error:  # The rest of the shutdown must go on.
            logger.warning("expertd: %s", error)
