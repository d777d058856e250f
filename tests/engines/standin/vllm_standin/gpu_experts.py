"""Lets vLLM's CPU platform take the expert formats of its GPU back ends."""

import torch
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.experts import cpu_moe, fused_batched_moe
from vllm.model_executor.layers.fused_moe.oracle import unquantized

FORMATS = modular_kernel.FusedMoEActivationFormat


class MappedExperts(cpu_moe.CPUUnquantizedExperts):
    """Takes global ids, among them -1 and other ranks'."""

    @staticmethod
    def activation_format():
        return FORMATS.PaddedStandard

    def apply(self, *, output, hidden_states, topk_weights, topk_ids, expert_map, **rest):
        local = torch.where(topk_ids >= 0, expert_map[topk_ids.clamp_min(0).long()], -1)
        tokens, choices = (local >= 0).nonzero(as_tuple=True)
        answers = hidden_states.new_empty(len(tokens), hidden_states.shape[1])
        if len(tokens):
            super().apply(
                output=answers,
                hidden_states=hidden_states[tokens],
                topk_weights=topk_weights[tokens, choices, None],
                topk_ids=local[tokens, choices, None],
                expert_map=None,
                **rest,
            )
        output.copy_(torch.zeros(output.shape).index_add_(0, tokens, answers.float()))


class BatchedExperts(fused_batched_moe.NaiveBatchedExperts):
    """vLLM's own reference for that format."""

    @staticmethod
    def is_supported_config(cls, moe, weight_key, activation_key, activation_format):
        return activation_format.is_batched, "it is for the batched format"

    def activation(self, kind, out, x):
        gate, up = x.chunk(2, -1)
        out.copy_(torch.nn.functional.silu(gate) * up)


def install():
    fused_batched_moe._is_capturing_or_compiling = lambda: False  # It asks CUDA.
    unquantized.backend_to_kernel_cls = lambda backend: [MappedExperts, BatchedExperts]
