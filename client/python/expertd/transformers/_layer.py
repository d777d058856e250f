"""Brings one layer's tokens to its experts and back."""

import enum
from typing import Any

import torch
from torch import Tensor
from transformers.distributed.expert_parallel import EPImplementation

from .. import Group, MismatchError, UnsupportedError
from ..torch import combine, dispatch
from ._groups import groups_of
from ._shared_batch import Gather, Take, share_size


class Gradients(enum.IntEnum):
    """Each has other operations in its backward pass, so ranks must agree on it."""

    NOTHING = 0
    EXPERTS = 1
    INPUTS = 2


class ExpertdEP(EPImplementation):  # type: ignore[misc]
    """What `ep_implementation="expertd"` names. transformers makes one for each experts module."""

    def __init__(self, experts: torch.nn.Module, ep_mesh: Any, tp_mesh: Any) -> None:
        super().__init__(experts, ep_mesh, tp_mesh)
        self._experts = experts
        self._groups = groups_of(getattr(experts, "config", None), ep_mesh)
        self._number = next(self._groups.layer_numbers)

    @torch.compiler.disable(reason="expertd sizes each layer's rows on the host")  # type: ignore[untyped-decorator]
    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, ids, weights = hidden_states, top_k_index, top_k_weights.float()
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            raise UnsupportedError(
                'ep_implementation="expertd" cannot be captured in a CUDA graph: '
                "it sizes each layer's rows on the host"
            )
        group = self._groups.serving(self.num_local_experts * self.ep_mesh.size(), ids.shape[1], x)
        gradients = self._gradients(x, weights)
        group.retry()  # After a refusal, the next line finds out whether the ranks are in step.
        pieces = self._agree(group, len(x), gradients)
        shared = self.tp_mesh.size() > 1
        if shared:
            x, ids, weights = (Take.apply(whole, self.tp_mesh) for whole in (x, ids, weights))
        sizes = [(len(x) + piece) // pieces for piece in range(pieces)]
        outputs = [
            self._route(group, gradients, *piece)
            for piece in zip(x.split(sizes), ids.split(sizes), weights.split(sizes), strict=True)
        ]
        group.wait()  # A GPU has only queued the combine, and a failed one must give no token.
        out = outputs[0] if pieces == 1 else torch.cat(outputs)
        return Gather.apply(out, self.tp_mesh, len(hidden_states)) if shared else out

    def _gradients(self, x: Tensor, weights: Tensor) -> Gradients:
        if not torch.is_grad_enabled():
            return Gradients.NOTHING
        if x.requires_grad or weights.requires_grad:
            return Gradients.INPUTS
        learns = any(parameter.requires_grad for parameter in self._experts.parameters())
        return Gradients.EXPERTS if learns else Gradients.NOTHING

    def _agree(self, group: Group, tokens: int, gradients: Gradients) -> int:
        """The pieces that the longest batch needs. If ranks are out of step, all raise alike."""
        table = torch.zeros(3, group.ranks, dtype=torch.float32, device="cpu")
        table[:, group.rank] = table.new_tensor([self._number, gradients, tokens])
        table = group.all_reduce(table.to(group.device))
        group.wait()
        layers, kinds, counts = table.long().tolist()
        sharing = self.tp_mesh.size()
        for rank in range(group.ranks):
            if layers[rank] != layers[0]:
                raise MismatchError(
                    f"rank 0 is at MoE layer {layers[0]}, but rank {rank} at {layers[rank]}: "
                    "every rank must run the same layers, even with no tokens"
                )
            if kinds[rank] != kinds[0]:
                ours, theirs = (Gradients(kinds[r]).name.lower() for r in (0, rank))
                raise MismatchError(
                    f"rank 0 records gradients for {ours}, but rank {rank} for {theirs}: "
                    "torch.no_grad() and requires_grad must agree among the ranks"
                )
            first = rank - rank % sharing  # Tensor parallelism is the mesh's innermost axis.
            if counts[rank] != counts[first]:
                raise MismatchError(
                    f"rank {first} has {counts[first]} tokens, but rank {rank} has {counts[rank]}: "
                    f"with tp_size={sharing} they must share a batch; fsdp_size gives each its own"
                )
        return max(1, -(-share_size(max(counts), sharing) // group.max_tokens))

    def _route(
        self, group: Group, gradients: Gradients, x: Tensor, ids: Tensor, weights: Tensor
    ) -> Tensor:
        x, ids, weights = x.contiguous(), ids.contiguous(), weights.contiguous()
        if gradients:
            recorded = dispatch(group, x, ids, weights, tag=self._number)
            return combine(self._run_experts(group, recorded.rows, recorded.counts), recorded)
        batch = group.dispatch(x, ids, weights, tag=self._number)
        y = self._run_experts(group, batch.rows, batch.counts) if len(batch.rows) else batch.rows
        return group.combine(y, batch, tag=self._number)

    def _run_experts(self, group: Group, rows: Tensor, counts: Tensor) -> Tensor:
        """Each row is one choice. Its weight here is 1, since the combine applies the real one."""
        group.wait()  # On a GPU, the counts of a failed dispatch would not add up to its rows.
        n = len(rows)
        if n:
            experts = torch.repeat_interleave(counts.long(), output_size=n)
        else:
            # Some experts take no empty batch, and their weights must still get a gradient.
            rows = torch.nn.functional.pad(rows, (0, 0, 0, 1))
            experts = counts.new_zeros(1, dtype=torch.long)
        y = self.experts_forward(rows, experts[:, None], rows.new_ones(len(rows), 1))
        return y[:n].to(rows.dtype).contiguous()
