"""Dispatch and combine with gradients, for `torch.compile` and CUDA graphs, and a layer on them.

    batch = expertd.torch.dispatch(group, x, ids, weights, layout="by_expert_padded")
    out = expertd.torch.combine(torch.bmm(batch.rows, ffn), batch)

A backward pass runs operations too, so every rank must make it, through the same calls.
"""

import torch

# Before this, the compiler cannot keep operations in order in a backward pass.
if torch.__version__ < "2.11.0.dev0":  # It compares as a version, not as text.
    raise ImportError(f"expertd.torch needs torch 2.11 or later, but this is {torch.__version__}")

from ._calls import Batch, combine, dispatch  # noqa: E402
from ._moe import MoE  # noqa: E402
from ._replication import keep_experts_local  # noqa: E402

__all__ = ["Batch", "MoE", "combine", "dispatch", "keep_experts_local"]
