"""DeepEP's V2 interface."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor

from .._arguments import integer, wrong_type
from .._dispatch import MAX_ALIGNMENT
from .._errors import InvalidError
from . import _elastic, _inputs, _settings, _sizes, _transfer
from ._ep_handle import EPHandle
from ._inputs import refuse
from ._transport import Transport, default_device, in_step, meet, rank_and_size
from .utils import EventHandle

_OVERLAP_SMS = 20
_MAX_TOKENS = "num_max_tokens_per_rank"


class ElasticBuffer:
    """Every rank of `group` constructs one, which joins a group of its bytes at once.

    Rows always arrive in the `deterministic` order, and all ranks form one scale-up domain. The
    arguments about QPs, service levels, CPU bytes and the hybrid mode have no effect. `device` and
    `name` are as for `Buffer`.

    A slow rank is waited for without limit, unless `num_gpu_timeout_secs`, or else
    `num_cpu_timeout_secs`, bounds each operation.
    """

    def __init__(
        self,
        group: Any,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: int | None = None,
        num_gpu_timeout_secs: int | None = None,
        explicitly_destroy: bool = False,
        *,
        device: Any = None,
        name: str | None = None,
        node_folding: bool | None = None,
        quantise_combine: str | None = None,
        **unsupported: Any,
    ) -> None:
        if unsupported:
            refuse("ElasticBuffer", unsupported)
        most = integer(_MAX_TOKENS, num_max_tokens_per_rank, 0, _inputs.MAX_TOKENS)
        if num_bytes is None:
            num_bytes = self.get_buffer_size_hint(
                group, most, hidden, num_topk, allow_multiple_reduction=allow_multiple_reduction
            )
        self.group = group
        self.num_bytes = integer("num_bytes", num_bytes, 1, sys.maxsize // 4)
        self.num_max_tokens_per_rank = most
        self.deterministic = bool(deterministic)
        self.allow_hybrid_mode = bool(allow_hybrid_mode)
        self.allow_multiple_reduction = bool(allow_multiple_reduction)
        self.prefer_overlap_with_compute = bool(prefer_overlap_with_compute)
        self.explicitly_destroy = bool(explicitly_destroy)
        self.num_allocated_qps = integer("num_allocated_qps", num_allocated_qps, 0) or 1
        timeout = None
        if num_cpu_timeout_secs is not None:
            timeout = integer("num_cpu_timeout_secs", num_cpu_timeout_secs, 1)
        if num_gpu_timeout_secs is not None:
            timeout = integer("num_gpu_timeout_secs", num_gpu_timeout_secs, 1)
        names = _MAX_TOKENS, "num_bytes", "allow_multiple_reduction"
        where, agreed = default_device(device), {each: getattr(self, each) for each in names}
        barred_by = None if self.allow_multiple_reduction else "allow_multiple_reduction=False"
        agreed["node_folding"] = _settings.node_folding(node_folding, barred_by)
        agreed["quantise_combine"] = _settings.combine_format(quantise_combine)
        place = meet(group, None, where, self.num_bytes, agreed, name)
        self._transport = Transport(place, where, "num_bytes", self.num_bytes, timeout=timeout)
        self.rank_idx, self.num_ranks = place.rank, place.ranks
        self.num_scaleout_ranks, self.num_scaleup_ranks = 1, place.ranks
        self.scaleout_rank_idx, self.scaleup_rank_idx = 0, place.rank

    def retry(self) -> None:
        """After a refusal, says that the next call repeats the refused one. expertd adds this."""
        self._transport.require_open()
        self._transport.group.retry()

    def destroy(self) -> None:
        """Waits for this rank's work, and frees the buffer. Results stay valid."""
        if not self.explicitly_destroy:
            raise InvalidError("destroy() needs a buffer with explicitly_destroy=True")
        self._transport.close()

    @staticmethod
    def get_buffer_size_hint(
        group: Any,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        ranks, unfolded = rank_and_size(group)[1], not allow_multiple_reduction
        return _sizes.elastic_hint(ranks, num_max_tokens_per_rank, hidden, num_topk, unfolded)

    @staticmethod
    def capture() -> EventHandle:
        return EventHandle()

    def get_comm_stream(self) -> Any:
        """The stream of asynchronous calls, or None on the CPU."""
        return self._transport.streams.private

    def get_logical_domain_size(self) -> tuple[int, int]:
        return self.num_scaleout_ranks, self.num_scaleup_ranks

    def get_physical_domain_size(self) -> tuple[int, int]:
        """The nodes, and the ranks on this one."""
        return self._transport.place.physical_domain

    def get_theoretical_num_sms(
        self, num_experts: int, num_topk: int, *bandwidths: Any, **more_bandwidths: Any
    ) -> int:
        """A few SMs with `prefer_overlap_with_compute`, and otherwise all of them."""
        return self._default_sms

    @functools.cached_property
    def _default_sms(self) -> int:
        if self.prefer_overlap_with_compute or not self._transport.where.is_gpu:
            return _OVERLAP_SMS
        sms: int = torch.cuda.get_device_properties(self._transport.device).multi_processor_count
        return max(sms - sms % 2, 4)

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        """The daemon has one endpoint for each peer, however many SMs there are."""
        return 1

    @in_step
    def barrier(
        self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
    ) -> None:
        """Holds the current stream, after this buffer's earlier calls, until every rank is here."""
        transport = self._transport
        transport.require_open()
        if with_cpu_sync and transport.where.capturing():
            raise InvalidError("with_cpu_sync cannot be captured")
        if with_cpu_sync and transport.where.is_gpu:
            torch.cuda.synchronize(transport.device)
        transport.streams.follow()
        transport.group.barrier()
        if with_cpu_sync:
            transport.group.wait()

    def _check_handle(self, handle: object) -> None:
        if not isinstance(handle, EPHandle):
            raise wrong_type("handle", handle, "an EPHandle")
        handle._route.require_of(self._transport)

    def _run(
        self, work: Any, inputs: object, asynchronous: bool, privately: bool, **previous: object
    ) -> tuple[Any, ...]:
        self._transport.require_open()
        if previous["previous_event"] is not None and not privately:
            raise InvalidError("previous_event needs allocate_on_comm_stream")
        self._transport.run_hooks()
        results, event = self._transport.streams.run(
            work, inputs, asynchronous, privately, **previous
        )
        return *results, event

    @in_step
    def dispatch(
        self,
        x: Any,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
        **unsupported: Any,
    ) -> tuple[Any, ...]:
        """Returns (recv_x, recv_topk_idx, recv_topk_weights, handle, event)."""
        if unsupported:
            refuse("dispatch", unsupported)
        device, totals = self._transport.device, cumulative_local_expert_recv_stats
        sms = integer("num_sms", num_sms, 0) or self._default_sms
        if handle is None:
            experts = _inputs.take_experts("num_experts", num_experts, self.num_ranks)
            most, alignment = num_max_tokens_per_rank, expert_alignment
            most = self.num_max_tokens_per_rank if most is None else most
            most = integer(_MAX_TOKENS, most, 1, _inputs.MAX_TOKENS)
            alignment = 1 if alignment is None else alignment
            alignment = integer("expert_alignment", alignment, 1, MAX_ALIGNMENT)
        else:
            self._check_handle(handle)
            if topk_idx is not None or do_cpu_sync:
                raise InvalidError("handle brings its routing, so pass no topk_idx or do_cpu_sync")
            _require_repeated(
                handle,
                do_expand=bool(do_expand),
                num_experts=num_experts,
                expert_alignment=expert_alignment,
                num_max_tokens_per_rank=num_max_tokens_per_rank,
            )
            experts = handle.num_experts
        if totals is not None:
            name, local = "cumulative_local_expert_recv_stats", experts // self.num_ranks
            _inputs.require_output(name, totals, device, torch.int32, (local,))

        def take_weights(ids: Tensor) -> Tensor | None:
            if topk_weights is None:
                return None
            return _inputs.take("topk_weights", topk_weights, device, _inputs.WEIGHTS, ids.shape)

        def fresh(rows: _transfer.Rows) -> tuple[Any, ...]:
            assert most is not None and alignment is not None
            ids = _inputs.take_ids(topk_idx, device, len(rows[0])).long()
            weights = take_weights(ids)
            _inputs.check_tokens(len(rows[0]), _MAX_TOKENS, most)
            _inputs.check_ids(ids, experts)
            if blocks := do_cpu_sync is None or bool(do_cpu_sync):
                _transfer.require_blocking_allowed(self._transport, "do_cpu_sync=False")
            if do_handle_copy:
                ids = ids.clone()
            elif _inputs.is_ready(topk_idx, device, (torch.int64,)):
                ids = topk_idx
            return _elastic.dispatch(
                self._transport,
                rows,
                ids,
                weights,
                experts=experts,
                expand=bool(do_expand),
                blocks=blocks,
                alignment=alignment,
                max_tokens=most,
                sms=sms,
            )

        def repeated(rows: _transfer.Rows) -> tuple[Any, ...]:
            assert handle is not None
            return *_elastic.repeat(handle, rows, take_weights(handle.topk_idx), sms), handle

        def work() -> tuple[Any, ...]:
            send = fresh if handle is None else repeated
            batch, weights, made = send(_inputs.take_rows(x, device))
            rows, scales = batch.rows, batch.scales
            if totals is not None:
                totals.add_(batch.counts)
            if do_expand and do_zero_padding:
                _elastic.zero_gaps(made, rows, scales, weights)
            if scales is not None and use_tma_aligned_col_major_sf:
                scales = _elastic.column_major(scales)
            return rows if scales is None else (rows, scales), batch.ids, weights, made

        return self._run(
            work,
            (x, topk_idx, topk_weights, totals, handle),
            async_with_compute_stream,
            allocate_on_comm_stream,
            previous_event=previous_event,
            previous_event_before_epilogue=previous_event_before_epilogue,
        )

    @in_step
    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Any = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        **unsupported: Any,
    ) -> tuple[Any, ...]:
        """Returns (combined_x, combined_topk_weights, event). The sums are not weighted."""
        if unsupported:
            refuse("combine", unsupported)
        self._check_handle(handle)
        sms = integer("num_sms", num_sms, 0) or handle.num_sms
        unfolded = handle.do_expand and not self.allow_multiple_reduction
        combine, pad = handle._route.combine, handle._pad
        return self._run(
            lambda: combine(pad(x), pad(topk_weights), bias, sms, unfolded),
            (x, topk_weights, bias, handle),
            async_with_compute_stream,
            allocate_on_comm_stream,
            previous_event=previous_event,
            previous_event_before_epilogue=previous_event_before_epilogue,
        )


def _require_repeated(handle: EPHandle, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None and value != getattr(handle, name):
            raise InvalidError(f"{name} is {value}, but handle has {getattr(handle, name)}")
