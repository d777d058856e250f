"""DeepEP's V1 interface."""

import dataclasses
import json
import math
import sys
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._arguments import integer, integers, wrong_type
from .._device import Device
from .._errors import InvalidError
from .._watch import Watch
from . import _inputs, _masks, _normal, _routing, _settings, _sizes
from ._inputs import IDS, ROWS, WEIGHTS, is_ready, refuse
from ._low_latency import Handles, LowLatency, Shape, Statistics, mode_of
from ._sizes import Config
from ._transport import Hook, Place, Transport, default_device, in_step, meet
from .utils import EventHandle, EventOverlap

_MAX_TOKENS = "num_max_dispatch_tokens_per_rank"
_AGREED = "num_nvl_bytes", "num_rdma_bytes", "low_latency_mode", "enable_shrink"
_SCRATCH_BYTES = 16 << 20


class Buffer:
    """Every rank of `group` constructs one, which joins a group of both its byte counts at once.

    That serves every mode and shape. The arguments about QPs, NVLink and fabrics have no effect:
    the daemon chooses.

    A slow rank is waited for without limit, but for `mask_after`. expertd adds these:

    Args:
        device: Default: the current GPU, or the CPU if there is none. A GPU must be the current
            one during calls, because events are recorded there.
        name: Begins the name of its group. Default: $EXPERTD_DEEP_EP_NAME, the model that vLLM
            or SGLang serves, or the program's name.
        mask_after: With `enable_shrink`, the seconds until a silent rank is masked, or `math.inf`.
            Default: $EXPERTD_DEEP_EP_MASK_AFTER, or 100.
        node_folding: Whether a combine sums within each node first. Default:
            $EXPERTD_DEEP_EP_NODE_FOLDING, or where that pays.
        quantise_combine: "fp8" halves a combine's bytes, and costs precision. Default:
            $EXPERTD_DEEP_EP_QUANTISE_COMBINE, or none.
    """

    num_sms = 20

    def __init__(
        self,
        group: Any,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        *,
        use_fabric: bool = False,
        device: Any = None,
        name: str | None = None,
        mask_after: float | None = None,
        node_folding: bool | None = None,
        quantise_combine: str | None = None,
        **unsupported: Any,
    ) -> None:
        if unsupported:
            refuse("Buffer", unsupported)
        self.group = group
        self.num_nvl_bytes = integer("num_nvl_bytes", num_nvl_bytes, 0, sys.maxsize // 4)
        self.num_rdma_bytes = integer("num_rdma_bytes", num_rdma_bytes, 0, sys.maxsize // 4)
        self.low_latency_mode = bool(low_latency_mode)
        self.explicitly_destroy = bool(explicitly_destroy)
        self.enable_shrink = bool(enable_shrink)
        mask_after = _settings.mask_after(mask_after, self.enable_shrink)
        where, agreed = default_device(device), {each: getattr(self, each) for each in _AGREED}
        # A lost relay takes living ranks' terms along, which a mask's status could not tell.
        barred_by = "enable_shrink" if self.enable_shrink else None
        agreed["node_folding"] = _settings.node_folding(node_folding, barred_by)
        agreed["quantise_combine"] = _settings.combine_format(quantise_combine)
        size = self.num_nvl_bytes + self.num_rdma_bytes
        self._open(meet(group, comm, where, size, agreed, name), where, mask_after)

    def _open(
        self, place: Place, where: Device, mask_after: float | None, timeout: float | None = None
    ) -> None:
        size = "num_nvl_bytes + num_rdma_bytes", self.num_nvl_bytes + self.num_rdma_bytes
        self._transport = Transport(
            place, where, *size, mask_after=mask_after, join_timeout=timeout
        )
        self.rank, self.group_size = place.rank, place.ranks
        self._device = self._transport.device
        self._scratch: dict[bool, Tensor] = {}
        self._forget_shapes()

    def _forget_shapes(self) -> None:
        self._shapes: dict[tuple[Any, ...], LowLatency] = {}
        self._handles: Handles = Watch()
        self._normal = _normal.Normal(self._transport)

    def invite(self, rank: int) -> str:
        """Text with which a new process can take that rank's place. expertd adds this.

        It holds the buffer's secret. See `replace()`.
        """
        transport = self._transport
        _masks.require_masks(transport)
        rank = integer("rank", rank, 0, self.group_size - 1)
        place = dataclasses.asdict(dataclasses.replace(transport.place, rank=rank))
        attributes = {each: getattr(self, each) for each in (*_AGREED, "explicitly_destroy")}
        return json.dumps([place, attributes, transport.mask_after])

    @classmethod
    def replace(
        cls, invitation: str, *, device: Any = None, timeout: float | None = None
    ) -> "Buffer":
        """A buffer in a masked rank's place, once the others call `readmit()`. expertd adds this.

        It needs no process group. `timeout` is the seconds to wait for them, by default 120.
        """
        buffer = cls.__new__(cls)
        try:
            fields, attributes, mask_after = json.loads(invitation)
            place = Place(**fields)
            vars(buffer).update(attributes, group=None)
        except (TypeError, ValueError):  # The error must not repeat the secret.
            raise InvalidError("invitation must be the text that invite() gave") from None
        buffer._open(place, default_device(device), mask_after, timeout)
        return buffer

    def readmit(self, absent: Iterable[int] = (), timeout: float | None = None) -> None:
        """Takes in a replacement for each masked rank that is not `absent`. expertd adds this.

        Every living rank calls it. Handles from before serve no more, and graphs go on.
        """
        self._change_ranks(_masks.readmit, absent, timeout)

    def _change_ranks(self, change: Any, *arguments: Any) -> None:
        before = self._transport.group
        change(self._transport, *arguments)
        if self._transport.group is not before:
            self._forget_shapes()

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
    def is_sm90_compiled() -> bool:
        """Callers ask this to learn whether FP8 works, which it always does."""
        return True

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        """Sets the SMs of later configs."""
        if integer("new_num_sms", new_num_sms, 2) % 2:
            raise InvalidError(f"new_num_sms is {new_num_sms}, but must be even")
        Buffer.num_sms = new_num_sms

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        integer("num_ranks", num_ranks, 1, _inputs.MAX_RANKS)
        return Config(Buffer.num_sms)

    get_combine_config = get_dispatch_config

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        tokens = num_max_dispatch_tokens_per_rank
        return _sizes.low_latency_hint(tokens, hidden, num_ranks, num_experts)

    def get_comm_stream(self) -> Any:
        """The stream of asynchronous calls, or None on the CPU."""
        return self._transport.streams.private

    def get_local_buffer_tensor(
        self, dtype: Any, size: Any = None, offset: int = 0, use_rdma_buffer: bool = False
    ) -> Tensor:
        """Up to 16 MiB that no transfer uses, so that writing them can harm none."""
        self._transport.require_open()
        if not isinstance(dtype, torch.dtype):
            raise InvalidError(f"dtype is {dtype!r}, but must be a torch.dtype")
        if (kind := bool(use_rdma_buffer)) not in self._scratch:
            count = min(self.num_rdma_bytes if kind else self.num_nvl_bytes, _SCRATCH_BYTES)
            with torch.inference_mode(False):  # Or it could be written only in that mode.
                self._scratch[kind] = torch.zeros(count, dtype=torch.uint8, device=self._device)
        spare = self._scratch[kind]
        if integer("offset", offset, 0, len(spare)) % dtype.itemsize:
            raise InvalidError(f"offset is {offset}, but must be a multiple of {dtype.itemsize}")
        room = (len(spare) - offset) // dtype.itemsize
        shape = [room] if size is None else integers("size", size)
        if min(shape, default=0) < 0 or math.prod(shape) > room:
            raise InvalidError(f"size is {shape}, but there is room for {room} elements")
        if not math.prod(shape):
            return spare.new_empty(shape, dtype=dtype)
        return spare[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)

    def _run(
        self, work: Any, inputs: object, previous: object, asynchronous: bool, privately: bool
    ) -> tuple[Any, ...]:
        self._transport.require_open()
        if privately and (previous is None or not asynchronous):
            raise InvalidError("allocate_on_comm_stream needs previous_event and async_finish")
        run = self._transport.streams.run
        results, event = run(work, inputs, asynchronous, privately, previous_event=previous)
        return *results, event

    @in_step
    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, ...]:
        """Returns (tokens per rank, per node or None, per expert, is_token_in_rank, event)."""
        experts = _inputs.take_experts("num_experts", num_experts, self.group_size)
        work = partial(_routing.layout, self._transport, topk_idx, experts)
        return self._run(work, topk_idx, previous_event, async_finish, allocate_on_comm_stream)

    @in_step
    def dispatch(
        self,
        x: Any,
        handle: Any = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
        **unsupported: Any,
    ) -> tuple[Any, ...]:
        """Returns (recv_x, recv_topk_idx, recv_topk_weights, counts by expert, handle, event)."""
        if unsupported:
            refuse("dispatch", unsupported)
        sms = _sms_of(config)
        alignment = integer("expert_alignment", expert_alignment, 1)
        capacity = integer("num_worst_tokens", num_worst_tokens, 0) or None
        if handle is not None and not (topk_idx is None and topk_weights is None):
            raise InvalidError("handle brings its routing, so pass no topk_idx or topk_weights")
        if (topk_idx is None) != (topk_weights is None):
            raise InvalidError("topk_idx and topk_weights come together or not at all")
        if handle is None and capacity and topk_idx is None:
            raise InvalidError("num_worst_tokens needs topk_idx")
        inputs = x, is_token_in_rank, num_tokens_per_expert, topk_idx, topk_weights

        def work() -> tuple[Any, ...]:
            if handle is None:
                return self._normal.dispatch(inputs, alignment, capacity, sms)
            route = _normal.route_of(self._transport, handle)
            received = route.repeat(_inputs.take_rows(x, self._device), sms)
            return _normal.rows_of(received), None, None, None, None

        self._transport.run_hooks()
        return self._run(work, inputs, previous_event, async_finish, allocate_on_comm_stream)

    @in_step
    def combine(
        self,
        x: Tensor,
        handle: Any,
        topk_weights: Tensor | None = None,
        bias: Any = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
        **unsupported: Any,
    ) -> tuple[Any, ...]:
        """Returns (combined_x, combined_topk_weights, event). The sums are not weighted."""
        if unsupported:
            refuse("combine", unsupported)
        sms, inputs = _sms_of(config), (x, topk_weights, bias)
        route = _normal.route_of(self._transport, handle)
        self._transport.run_hooks()
        stream_arguments = previous_event, async_finish, allocate_on_comm_stream
        return self._run(lambda: route.combine(*inputs, sms), inputs, *stream_arguments)

    def _require_low_latency(self) -> None:
        self._transport.require_open()
        if not self.low_latency_mode:
            raise InvalidError("this call needs a buffer with low_latency_mode=True")

    def _low_latency_mode_for(
        self, x: Tensor, ids: Tensor, max_tokens: Any, experts: Any
    ) -> LowLatency:
        self._require_low_latency()
        max_tokens = integer(_MAX_TOKENS, max_tokens, 1, _inputs.MAX_TOKENS)
        experts = _inputs.take_experts("num_experts", experts, self.group_size)
        hidden = integer("the width of x", x.shape[1], 1, _inputs.MAX_HIDDEN)
        _inputs.check_tokens(len(x), _MAX_TOKENS, max_tokens)
        _inputs.check_ids(ids, experts)
        shape = Shape(max_tokens, experts, ids.shape[1], hidden, x.dtype)
        if shape not in self._shapes:
            self._shapes[shape] = LowLatency(self._transport, shape, self._handles)
        return self._shapes[shape]

    def _check_waits(self, name: str, waits: Any) -> None:
        _inputs.require_output(name, waits, self._device, torch.int64, (self.group_size,))
        if self._transport.where.capturing():
            raise InvalidError(f"{name} makes the host wait, so it cannot be captured")

    @in_step
    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        *,
        use_nvfp4: bool = False,
        x_global_scale: Tensor | None = None,
        **unsupported: Any,
    ) -> tuple[Any, Tensor, Any, EventOverlap, Hook | None]:
        """Returns (recv_x, recv_count, handle, event, hook). It runs on the current stream.

        `use_nvfp4` overrides `use_fp8`, and gives what FlashInfer's masked GEMM takes.
        """
        if unsupported:
            refuse("low_latency_dispatch", unsupported)
        if async_finish and return_recv_hook:
            raise InvalidError("async_finish and return_recv_hook exclude each other")
        format, scale = _native.FORMAT_PLAIN, None
        if use_nvfp4:
            format = _native.FORMAT_NVFP4
            scale = _inputs.take_global_scale(x_global_scale, self._device, self._transport.where)
        elif use_fp8:
            if use_ue8m0 and not round_scale:
                raise InvalidError("use_ue8m0 needs round_scale")
            format = _native.FORMAT_FP8_POW2 if round_scale else _native.FORMAT_FP8
            format = _native.FORMAT_FP8_UE8M0 if use_ue8m0 else format

        device, most, mode = self._device, num_max_dispatch_tokens_per_rank, None
        if is_ready(x, device, ROWS[0]) and is_ready(topk_idx, device, IDS[0]):
            rows, ids = x.shape, topk_idx.shape
            if type(most) is type(num_experts) is int and len(rows) == len(ids) == 2:
                if rows[0] == ids[0] <= most and not self._transport.closed:
                    mode = self._shapes.get((most, num_experts, ids[1], rows[1], x.dtype))
        if mode is None:
            x = _inputs.take("x", x, device, ROWS, ("tokens", "hidden"))
            topk_idx = _inputs.take_ids(topk_idx, device, len(x))
            mode = self._low_latency_mode_for(x, topk_idx, most, num_experts)

        counts, waits = cumulative_local_expert_recv_stats, dispatch_wait_recv_cost_stats
        if counts is not None:
            name = "cumulative_local_expert_recv_stats"
            _inputs.require_output(name, counts, device, torch.int32, mode.shape[:1])
        if waits is not None:
            self._check_waits("dispatch_wait_recv_cost_stats", waits)
        statistics = None if counts is None and waits is None else Statistics(counts, waits)
        result, count, handle, hook = mode.dispatch(
            x, topk_idx, format, scale, statistics, return_recv_hook
        )
        return result, count, handle, EventOverlap(EventHandle() if async_finish else None), hook

    @in_step
    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: Any,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
        **unsupported: Any,
    ) -> tuple[Tensor, EventOverlap, Hook | None]:
        """Returns (combined_x, event, hook). `use_logfmt` changes nothing."""
        if unsupported:
            refuse("low_latency_combine", unsupported)
        if async_finish and return_recv_hook:
            raise InvalidError("async_finish and return_recv_hook exclude each other")
        mode, device = mode_of(handle, self._transport), self._device
        choices, kind = (handle._tokens, mode.stated.top_k), mode.rows
        in_place = False
        if zero_copy:
            if use_logfmt:
                raise InvalidError("use_logfmt and zero_copy exclude each other")
            if handle._staging is None:
                raise InvalidError("zero_copy needs get_next_low_latency_combine_buffer(handle)")
            _inputs.take("x", x, device, kind, mode.shape, any_strides=True)
            x, in_place = handle._staging
        elif not (is_ready(x, device, kind[0]) and x.shape == mode.shape):
            x = _inputs.take("x", x, device, kind, mode.shape)
        if not (is_ready(topk_idx, device, IDS[0]) and topk_idx.shape == choices):
            _inputs.take("topk_idx", topk_idx, device, IDS, choices)  # The handle has the routes.
        if not (is_ready(topk_weights, device, WEIGHTS[0]) and topk_weights.shape == choices):
            topk_weights = _inputs.take("topk_weights", topk_weights, device, WEIGHTS, choices)
        if out is not None:
            shape = choices[0], mode.shape[2]
            if not (is_ready(out, device, kind[0]) and out.shape == shape):
                _inputs.require_output("out", out, device, x.dtype, shape)
        if combine_wait_recv_cost_stats is not None:
            self._check_waits("combine_wait_recv_cost_stats", combine_wait_recv_cost_stats)
        result, hook = mode.combine(
            x, topk_weights, handle, out, combine_wait_recv_cost_stats, return_recv_hook, in_place
        )
        return result, EventOverlap(EventHandle() if async_finish else None), hook

    def get_next_low_latency_combine_buffer(self, handle: Any) -> Tensor:
        """The rows of the next `zero_copy` combine, which other ranks read where they lie."""
        self._require_low_latency()
        return mode_of(handle, self._transport).staging(handle)

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """No mode leaves anything behind that another would need cleaned."""
        self._require_low_latency()

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """Masks a rank for the whole group. Its own calls then raise."""
        _masks.update(self._transport, rank_to_mask, mask)

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        """Sets int32 `[ranks]` to 1 for each masked rank, on the current stream."""
        _masks.query(self._transport, mask_status)

    def low_latency_clean_mask_buffer(self) -> None:
        """Unmasks the ranks that live. If there are any, it waits until all that live call it."""
        self._change_ranks(_masks.clean)


def _sms_of(config: object) -> int:
    if config is None:
        return Buffer.num_sms
    if not isinstance(config, Config):
        raise wrong_type("config", config, "a Config")
    return config._sms
