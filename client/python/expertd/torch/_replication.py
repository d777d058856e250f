"""Keeps experts from the wrappers that take every parameter to be the same on all ranks."""

import weakref
from typing import Any

import torch
from torch.nn import Module, Parameter
from torch.nn.parallel import DistributedDataParallel

from .._errors import UnsupportedError

EXPERT_NAMES = "gate_up", "down"

_checked: weakref.WeakSet[Module] = weakref.WeakSet()


class HoldsExperts(Module):  # type: ignore[misc]
    group: Any

    # With this overridden, both kinds of FSDP come through here.
    def __setattr__(self, name: str, value: Any) -> None:
        self._refuse_shards(name, value)
        super().__setattr__(name, value)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        self._refuse_shards(name, param)
        super().register_parameter(name, param)

    def _refuse_shards(self, name: str, value: Any) -> None:
        if name not in EXPERT_NAMES or self.group.ranks == 1:
            return
        flattened = any(
            hasattr(t, "_fsdp_flattened") for t in (value, getattr(value, "_base", None))
        )
        if flattened or hasattr(value, "device_mesh"):
            raise UnsupportedError(
                f"{name} holds other experts on each rank, so it cannot be sharded again: give "
                "expertd.torch.keep_experts_local(model) to fully_shard() as ignored_params, or to "
                "FullyShardedDataParallel as ignored_states"
            )


def _experts(model: Module) -> dict[str, tuple[HoldsExperts, Parameter]]:
    return {
        f"{path}.{name}".removeprefix("."): (layer, parameter)
        for path, layer in model.named_modules()
        if isinstance(layer, HoldsExperts)
        for name, parameter in layer.named_parameters(recurse=False)
        if name in EXPERT_NAMES
    }


def keep_experts_local(model: Module) -> set[Parameter]:
    """Has `DistributedDataParallel(model)` leave the experts of its `MoE` layers alone.

    Returns them, for `fully_shard(ignored_params=...)`.
    """
    experts = _experts(model)
    ignored = {*getattr(model, "_ddp_params_and_buffers_to_ignore", ()), *experts}
    # For a parameter of the model itself, DDP looks for both spellings.
    ignored |= {f".{name}" for name in experts if "." not in name}
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, sorted(ignored))
    return {parameter for _, parameter in experts.values()}


def refuse_averaged_experts() -> None:
    """Call it in a forward pass. DDP is right only among ranks that have the same experts."""
    wrapper = DistributedDataParallel._get_active_ddp_module()
    if wrapper is None or wrapper in _checked:
        return
    held = [
        layer.group.local_experts
        for name, (layer, _) in _experts(wrapper.module).items()
        if name not in wrapper.parameters_to_ignore
    ]
    everyones = [held] * wrapper.process_group.size()
    if held:
        torch.distributed.all_gather_object(everyones, held, group=wrapper.process_group)
    if any(theirs != held for theirs in everyones):
        raise UnsupportedError(
            "DistributedDataParallel has overwritten each rank's experts with rank 0's, and would "
            "average their gradients: call expertd.torch.keep_experts_local(model) before it"
        )
    _checked.add(wrapper)
