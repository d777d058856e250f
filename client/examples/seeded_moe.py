"""Makes a small model of one of transformers' MoE families, with seeded weights."""

import dataclasses
from typing import Any

import torch
import transformers

# Families name the same size differently. Each takes those that its config has.
SIZES = {
    "vocab_size": 512,
    "unpadded_vocab_size": 512,
    "vocab_size_per_layer_input": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "hidden_size": 64,
    "num_hidden_layers": 4,
    "num_layers": 2,
    "attn_layer_period": 2,
    "attn_layer_offset": 1,
    "layer_group_size": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 16,
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "intermediate_size": 48,
    "moe_intermediate_size": 48,
    "shared_expert_intermediate_size": 48,
    "shared_intermediate_size": 48,
    "expert_ffn_hidden_size": 48,
    "enable_moe_block": True,
    "n_shared_experts": 1,
    "zero_expert_num": 4,
    "num_experts": 12,
    "num_local_experts": 12,
    "n_routed_experts": 12,
    "moe_num_experts": 12,
    "num_experts_per_tok": 3,
    "top_k_experts": 3,
    "moe_topk": 3,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "initializer_range": 0.2,  # Large enough for the experts to decide the tokens.
}


def seeded_model(family: str) -> Any:
    """`family` is a `model_type`, such as "mixtral". One that stays large is a ValueError."""
    if family not in transformers.CONFIG_MAPPING:
        raise ValueError(f"transformers {transformers.__version__} has no family {family!r}")
    kind = transformers.CONFIG_MAPPING[family]
    try:
        known = {field.name for field in dataclasses.fields(kind)}
        config = kind(**{name: size for name, size in SIZES.items() if name in known})
        with torch.device("meta"):
            parameters = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    except Exception as error:  # Configs check themselves with errors of many kinds.
        raise ValueError(f"cannot make a small {family}: {str(error).splitlines()[0]}") from error
    if parameters > 100_000_000:
        raise ValueError(f"cannot make a small {family}: it keeps {parameters:,} parameters")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if "experts" in name and name.endswith("bias"):  # Zeros would hide a lost bias.
            torch.nn.init.normal_(parameter, std=0.2)
    return model
