"""What every expert format shares of vLLM's prepare and finalize steps."""

import functools
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.v1.worker.ubatching import dbo_current_ubatch_id, dbo_enabled, dbo_maybe_run_recv_hook

from .._batch import Batch
from .._group import Group
from ._manager import Manager

# The experts' rows, their scales, counts, ids and weights. None keeps the router's ids or weights.
Prepared = tuple[Tensor, Tensor | None, Any, Tensor | None, Tensor | None]
Hook = Callable[[], object]


class Exchange(mk.FusedMoEPrepareAndFinalizeModular):  # type: ignore[misc]
    """One layer's dispatch and combine.

    A call is made in halves only if vLLM has work to put between them: the other microbatch, or
    the shared experts. Its hooks leave one operation in flight at most, so a budget's order holds.

    A combine in place is always whole. It ends only when every rank has read the area, so the next
    layer's experts may write there.
    """

    def __init__(self, manager: Manager, group: Group, tag: int) -> None:
        super().__init__()
        self.group = group
        self._manager = manager
        self._tag = tag
        self._in_place_rows = manager.in_place_rows[group]
        self._batches: dict[int, Batch] = {}  # By microbatch.

    @abstractmethod
    def _arguments(
        self, x: Tensor, ids: Tensor, weights: Tensor, quant: Any, weighted: bool
    ) -> dict[str, Any]:
        """Those of the dispatch. With `weighted`, the rows hold their weights already."""

    @abstractmethod
    def _receive(self, batch: Batch, quant: Any) -> Prepared: ...

    def _answers(
        self, y: Tensor, weights: Tensor, ids: Tensor, weighted: bool, reducer: Any
    ) -> Tensor:
        """The experts' output as the combine takes it."""
        return y

    def _is_in_place(self, rows: int) -> bool:
        """Ranks agree on it: vLLM gives all the same counts and microbatches, in graphs too."""
        return rows in self._in_place_rows and not dbo_enabled()

    def num_dispatchers(self) -> int:
        return self.group.ranks

    def max_num_tokens_per_rank(self) -> int | None:
        return None

    def topk_indices_dtype(self) -> Any:
        return None

    def output_is_reduced(self) -> bool:
        return True

    def supports_async(self) -> bool:
        return True

    def prepare_async(
        self,
        a1: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        num_experts: int,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        quant_config: Any,
        defer_input_quant: bool = False,
    ) -> tuple[Hook | None, Callable[[], Prepared]]:
        if apply_router_weight_on_input:
            a1 = a1 * topk_weights.to(a1.dtype)
        quant = None if defer_input_quant or quant_config.quant_dtype is None else quant_config
        weights, whole = topk_weights.float(), not dbo_enabled()
        arguments = self._arguments(a1, topk_ids, weights, quant, apply_router_weight_on_input)
        arguments["wait"] = whole
        sent: Any = self.group.dispatch(**arguments, tag=self._tag)

        def receiver() -> Prepared:
            batch = self._batches[dbo_current_ubatch_id()] = sent if whole else sent.wait()
            return self._receive(batch, quant)

        return None if whole else sent.wait, receiver

    def prepare(self, *arguments: Any, **keywords: Any) -> Prepared:
        return self.prepare_async(*arguments, **keywords)[1]()

    def finalize_async(
        self,
        output: Tensor,
        fused_expert_output: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        apply_router_weight_on_input: bool,
        weight_and_reduce_impl: Any,
    ) -> tuple[Hook | None, Hook]:
        y = self._answers(
            fused_expert_output,
            topk_weights,
            topk_ids,
            apply_router_weight_on_input,
            weight_and_reduce_impl,
        )
        if y.data_ptr() == output.data_ptr():  # vLLM lends it to the experts if the shapes agree.
            y = y.clone()
        batch = self._batches.pop(dbo_current_ubatch_id())
        combine = functools.partial(
            self.group.combine,
            y,
            batch,
            out=output,
            quantise=self._manager.options.quantise_combine,
            tag=self._tag,
        )
        if self._is_in_place(batch.capacity):
            return None, functools.partial(combine, in_place=True)  # After the shared experts.
        if dbo_enabled() or self._manager.has_shared_experts:
            dbo_maybe_run_recv_hook()
            sent = combine(wait=False)
            return sent.wait, sent.wait
        return None, combine

    def finalize(self, *arguments: Any, **keywords: Any) -> None:
        self.finalize_async(*arguments, **keywords)[1]()
