"""A small expert-parallel layer."""

import torch
from torch import Tensor

from .. import _arguments
from .._errors import InvalidError
from .._group import Group
from ._calls import _require, combine, dispatch


class MoE(torch.nn.Module):  # type: ignore[misc]
    """A softmax router and this rank's SwiGLU experts, on the group's device and in its dtype.

    Every rank calls it, even with no tokens. Layers may share a group.

    Args:
        group: Gives the experts, top-k and hidden size.
        intermediate: The width of each expert.
        capacity: The rows for each expert. By default the host waits for the counts and takes the
            largest, which a CUDA graph cannot do. `ranks * max_tokens` never overflows.
        normalise: Whether a token's weights are scaled to a sum of 1.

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
        normalise: bool = True,
    ) -> None:
        super().__init__()
        _require("group", group, Group, "the Group from expertd.join()")
        if group.top_k > group.experts:
            raise InvalidError(f"the group's top_k is {group.top_k}, of {group.experts} experts")
        width = _arguments.integer("intermediate", intermediate, 1)
        self.group = group
        self.capacity = None if capacity is None else _arguments.integer("capacity", capacity, 0)
        self.normalise = normalise
        local, hidden = len(group.local_experts), group.hidden
        where = {"device": group.device, "dtype": getattr(torch, group.dtype)}
        self.router = torch.nn.Parameter(torch.empty(group.experts, hidden, **where))
        self.gate_up = torch.nn.Parameter(torch.empty(local, hidden, 2 * width, **where))
        self.down = torch.nn.Parameter(torch.empty(local, width, hidden, **where))
        self.reset_parameters()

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
        _require("x", x, Tensor, "a torch tensor")
        hidden = self.group.hidden
        if x.dim() == 0 or x.shape[-1] != hidden:
            raise InvalidError(f"x has shape {list(x.shape)}, but must be [..., {hidden}]")
        if x.device != self.router.device:
            raise InvalidError(f"x is on {x.device}, but the layer is on {self.router.device}")
        tokens = x.reshape(-1, hidden)
        scores = (tokens.float() @ self.router.float().T).softmax(dim=-1)
        weights, ids = scores.topk(self.group.top_k)
        if self.normalise:
            weights = weights / weights.sum(dim=-1, keepdim=True)
        batch = dispatch(
            self.group, tokens, ids, weights, layout="by_expert_padded", capacity=self.capacity
        )
        gate, up = torch.bmm(batch.rows, self.gate_up).chunk(2, dim=-1)
        y = torch.bmm(torch.nn.functional.silu(gate) * up, self.down)
        return combine(y, batch).view(x.shape)
