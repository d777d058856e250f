"""The routed experts of a transformers model, as both sides of a pool must see them."""

import re
from typing import Any

import torch

from .._errors import UnsupportedError

_TOP_K = "num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k"


def holds_experts(module: torch.nn.Module) -> bool:
    return hasattr(module, "is_concatenated")  # transformers' experts interface sets it.


def experts_of(model: torch.nn.Module) -> dict[int, tuple[str, Any]]:
    """Each module of experts and its name, by its layer's number, which is its requests' tag."""
    found: dict[int, tuple[str, Any]] = {}
    for name, module in model.named_modules():
        if not holds_experts(module):
            continue
        number = re.search(r"\.(\d+)\.", f".{name}.")
        if number is None or int(number[1]) in found:
            raise UnsupportedError(
                f"a pool tells layers apart by their numbers, but {name} has none of its own"
            )
        found[int(number[1])] = name, module
    if not found:
        raise UnsupportedError(
            f"{type(model).__name__} has no routed experts that use transformers' experts interface"
        )
    return found


def shape_of(layers: dict[int, tuple[str, Any]]) -> dict[str, Any]:
    """The pool's experts, top_k and hidden."""
    shapes = set()
    for name, module in layers.values():
        top_k = next(filter(None, (getattr(module.config, key, None) for key in _TOP_K)), None)
        if not isinstance(top_k, int):
            raise UnsupportedError(
                f"the config of {name} has no number for any of {', '.join(_TOP_K)}"
            )
        down = module.down_proj.shape
        shapes.add((down[0], top_k, down[2 if module.is_transposed else 1]))
    if len(shapes) > 1:
        raise UnsupportedError(
            f"a pool has one shape, but the model's layers have {sorted(shapes)}"
        )
    return dict(zip(("experts", "top_k", "hidden"), shapes.pop(), strict=True))
