"""A small expert-parallel layer."""

import copy
from typing import Any

import torch
from torch import Tensor

from .. import _arguments
from .._dtypes import ITEM_BYTES
from .._errors import InvalidError
from .._group import Group
from . import _checkpoints
from ._calls import _convert, _require, abandon, autocast_dtype, combine, dispatch
from ._grouped import grouped_mm, has_kernel, multiply
from ._replication import HoldsExperts, refuse_averaged_experts

# Up to this size, room for the worst routing costs a GPU less than a wait for the counts.
_ROOM_BYTES = 128 << 20


def _is_recorded() -> bool:
    """Whether autograd, a compiler or a dispatch mode needs to see torch operations."""
    return bool(
        torch.is_grad_enabled()
        or torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
    )


class MoE(HoldsExperts):
    """A softmax router and this rank's SwiGLU experts, on the group's device and in its dtype.

    Every rank calls it, even with no tokens. Layers may share a group.

    Args:
        group: Gives the experts, top-k and hidden size.
        intermediate: The width of each expert.
        capacity: The rows for each expert. By default the host may wait for the counts,
            which a CUDA graph cannot do. `ranks * max_tokens` never overflows.
        normalise: Whether a token's weights are scaled to a sum of 1. Default: unless top-k is 1,
            where the router would then learn nothing.
        tag: For its dispatches, such as the layer's number.
        mesh: A `DeviceMesh` of the group's ranks, in order, over which `state_dict()` shards the
            experts. Default: torch.distributed's world, if that is the group.

    Attributes:
        router: `[experts, hidden]`. Every rank has a copy, whose gradient covers its own tokens.
        gate_up: `[local experts, hidden, 2 * intermediate]`, with the gate's columns first.
        down: `[local experts, intermediate, hidden]`. Experts' gradients cover all ranks' tokens.
    """

    def __init__(
        self,
        group: Group,
        intermediate: int,
        *,
        capacity: int | None = None,
        normalise: bool | None = None,
        tag: int = 0,
        mesh: Any = None,
    ) -> None:
        super().__init__()
        _require("group", group, Group, "the Group from expertd.join()")
        if group.top_k > group.experts:
            raise InvalidError(f"the group's top_k is {group.top_k}, of {group.experts} experts")
        width = _arguments.integer("intermediate", intermediate, 1)
        self.group = group
        self.capacity = None if capacity is None else _arguments.integer("capacity", capacity, 0)
        self.normalise = group.top_k > 1 if normalise is None else normalise
        self.tag = _arguments.integer("tag", tag, 0)
        if mesh is not None and (mesh.shape, mesh.get_coordinate()[0]) != (
            (group.ranks,),
            group.rank,
        ):
            raise InvalidError(
                f"mesh must have one axis of {group.ranks} ranks, in the group's order"
            )
        self.mesh = mesh
        local, hidden = len(group.local_experts), group.hidden
        where = {"device": group.device, "dtype": getattr(torch, group.dtype)}
        self.router = torch.nn.Parameter(torch.empty(group.experts, hidden, **where))
        self.gate_up = torch.nn.Parameter(torch.empty(local, hidden, 2 * width, **where))
        self.down = torch.nn.Parameter(torch.empty(local, width, hidden, **where))
        self.reset_parameters()
        _checkpoints.add_hooks(self)
        _checkpoints.watch(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "MoE":
        memo[id(self.mesh)] = self.mesh  # It holds process groups.
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        _checkpoints.watch(twin)
        return twin

    def reset_parameters(self) -> None:
        """After the same `torch.manual_seed()` on each rank, any split gives one model."""
        seed = int(torch.randint(2**62, (), device="cpu"))
        generator = torch.Generator(self.router.device)

        def fill(matrix: Tensor, inputs: int) -> None:
            torch.nn.init.uniform_(matrix, -(inputs**-0.5), inputs**-0.5, generator)

        generator.manual_seed(seed)
        fill(self.router, self.group.hidden)
        for local, expert in enumerate(self.group.local_experts):
            generator.manual_seed(seed + 1 + expert)
            for matrix in (self.gate_up.detach()[local], self.down.detach()[local]):
                fill(matrix, len(matrix))

    def forward(self, x: Tensor) -> Tensor:
        """`[..., hidden]` in and out, with up to `max_tokens` tokens in all."""
        try:
            tokens = self._take(x)
            weights, ids = self._route(tokens)
            dtype = autocast_dtype(x) or self.down.dtype
            gate_up, down = self.gate_up.to(dtype), self.down.to(dtype)
        except (InvalidError, torch.OutOfMemoryError) as error:
            abandon(self.group, error)
            raise
        group, recorded = self.group, _is_recorded()
        one_kernel = has_kernel(down)
        # Without the kernel, only this keeps the host from waiting for the counts.
        padded = self.capacity is not None and x.is_cuda and not one_kernel
        options: dict[str, Any] = {
            "layout": "by_expert_padded" if padded else "by_expert",
            "capacity": self.capacity if padded else self._rows(one_kernel and not recorded),
            "tag": self.tag,
        }
        if recorded:
            batch: Any = dispatch(group, tokens, ids, weights, **options)
        else:  # The operations take the host longer than a decode step takes the GPU.
            refuse_averaged_experts()
            tokens = _convert("x", tokens, getattr(torch, group.dtype), autocasts=True)
            batch = group.dispatch(tokens, ids, weights, **options)
        ends = None if padded else batch.counts.cumsum(0, dtype=torch.int32)

        def times(rows: Tensor, matrices: Tensor) -> Tensor:
            if padded:
                return torch.bmm(rows, matrices)
            return (grouped_mm if recorded else multiply)(rows, matrices, ends)

        gate, up = times(batch.rows.to(dtype), gate_up).chunk(2, dim=-1)
        y = times(torch.nn.functional.silu(gate) * up, down).to(batch.rows.dtype)
        out = combine(y, batch) if recorded else group.combine(y, batch, tag=self.tag)
        return out.view(x.shape)

    def _take(self, x: Tensor) -> Tensor:
        _require("x", x, Tensor, "a torch tensor")
        hidden = self.group.hidden
        if x.dim() == 0 or x.shape[-1] != hidden:
            raise InvalidError(f"x has shape {list(x.shape)}, but must be [..., {hidden}]")
        if x.device != self.router.device:
            raise InvalidError(f"x is on {x.device}, but the layer is on {self.router.device}")
        if self.down.shape[0] != len(self.group.local_experts):
            raise InvalidError("the group's placement has changed, so make the layer again")
        return x.reshape(-1, hidden)

    def _route(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(torch.device(self.group.device).type, enabled=False):
            scores = (tokens.float() @ self.router.float().T).softmax(dim=-1)
        weights, ids = scores.topk(self.group.top_k)
        return weights / weights.sum(dim=-1, keepdim=True) if self.normalise else weights, ids

    def _rows(self, may_leave_room: bool) -> int | None:
        """The capacity of packed rows, or None to wait for the counts."""
        group, local = self.group, len(self.group.local_experts)
        most = group.ranks * group.max_tokens * min(local, group.top_k)
        if self.capacity is not None:
            return min(local * self.capacity, most)
        fits = most * group.hidden * ITEM_BYTES[group.dtype] <= _ROOM_BYTES
        return most if may_leave_room and fits else None
