"""Shows experts in state dicts as shards of one tensor.

torch.distributed.checkpoint takes a plain tensor to be the same on all ranks, and keeps one rank's.
The parameters themselves stay plain, because most of torch refuses a mix of both kinds.
"""

import functools
import weakref
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._errors import InvalidError, UnsupportedError
from .._group import Group
from ._replication import EXPERT_NAMES, HoldsExperts

_layers: weakref.WeakSet[HoldsExperts] = weakref.WeakSet()
_optimisers: weakref.WeakSet[Optimizer] = weakref.WeakSet()


class _Unplaced(Tensor):  # type: ignore[misc]
    """Experts that no DTensor can describe. Other tools see a plain tensor."""

    def __create_write_items__(self, *_: object) -> NoReturn:
        raise UnsupportedError(
            "torch.distributed.checkpoint cannot tell which experts this rank has: give the MoE "
            "a mesh= of its group's ranks, and place the experts as torch.chunk() would"
        )

    __create_chunk_list__ = __get_tensor_shard__ = __create_write_items__

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()


def _is_distributed(group: Group) -> bool:
    distributed = torch.distributed
    return bool(group.ranks > 1 and distributed.is_available() and distributed.is_initialized())


def _mesh_of(layer: HoldsExperts) -> Any:
    group, distributed = layer.group, torch.distributed
    size = -(-group.experts // group.ranks)
    chunk = range(group.experts)[group.rank * size : (group.rank + 1) * size]
    if group.local_experts != tuple(chunk):
        return None
    world = distributed.get_rank(), distributed.get_world_size()
    if layer.mesh is None and world == (group.rank, group.ranks):
        device = torch.device(group.device).type
        return distributed.DeviceMesh.from_group(distributed.group.WORLD, device)
    return layer.mesh


def _as_shard(layer: HoldsExperts, local: Tensor) -> Tensor:
    if not _is_distributed(layer.group):
        return local
    mesh = _mesh_of(layer)
    if mesh is None:
        return local.as_subclass(_Unplaced)
    from torch.distributed.tensor import DTensor, Shard  # It takes a second to import.
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    shape = torch.Size((layer.group.experts, *local.shape[1:]))
    # Not from_local(), which would move an offloaded tensor back to the mesh's device.
    spec = DTensorSpec(mesh, (Shard(0),), TensorMeta(shape, local.stride(), local.dtype))
    return DTensor(local, spec, requires_grad=False)


def _as_local(layer: HoldsExperts, saved: Tensor) -> Tensor:
    """Takes a shard, all the experts, or this rank's."""
    group = layer.group
    if hasattr(saved, "device_mesh"):
        own = _mesh_of(layer)
        if own is not None and (saved.device_mesh, *map(str, saved.placements)) == (own, "S(0)"):
            return saved.to_local()
        saved = saved.full_tensor()
    saved = saved.as_subclass(Tensor) if isinstance(saved, _Unplaced) else saved
    return saved[list(group.local_experts)] if saved.shape[:1] == (group.experts,) else saved


def _after_saving(layer: HoldsExperts, state: Any, prefix: str, metadata: dict[str, Any]) -> None:
    for key in (prefix + name for name in EXPERT_NAMES):
        if key in state and not state[key].requires_grad:  # With keep_vars, it is the parameter.
            state[key] = _as_shard(layer, state[key])
    metadata["experts"] = list(layer.group.local_experts)


def _before_loading(layer: HoldsExperts, state: Any, prefix: str, metadata: Any, *_: Any) -> None:
    own = list(layer.group.local_experts)
    for key in (prefix + name for name in EXPERT_NAMES):
        if not isinstance(saved := state.get(key), Tensor):
            continue
        theirs = metadata.get("experts", own)
        is_whole = not hasattr(saved, "device_mesh") and len(saved) == layer.group.experts
        if theirs != own and not is_whole:
            raise InvalidError(f"{key} holds experts {theirs}, but this rank has {own}")
        state[key] = _as_local(layer, saved)


def _convert_moments(optimiser: Optimizer, state: dict[Any, Any], convert: Any) -> None:
    """`state` is keyed as in a state dict, whose parameters are in the optimiser's order."""
    owners = {
        id(vars(layer)["_parameters"].get(name)): layer
        for layer in _layers
        for name in EXPERT_NAMES
    }
    for group, saved in zip(optimiser.param_groups, state["param_groups"], strict=False):
        for parameter, key in zip(group["params"], saved["params"], strict=False):
            if id(parameter) in owners and key in state["state"]:
                state["state"][key] = _converted(
                    owners[id(parameter)], state["state"][key], convert
                )


def _converted(layer: HoldsExperts, moments: dict[str, Any], convert: Any) -> dict[str, Any]:
    return {
        name: convert(layer, value) if isinstance(value, Tensor) and value.dim() == 3 else value
        for name, value in moments.items()
    }


def _before_loading_moments(optimiser: Optimizer, state: dict[str, Any]) -> None:
    state["state"] = dict(state["state"])  # Only the outermost dict is a copy.
    _convert_moments(optimiser, state, _as_local)


def _meet_optimiser(optimiser: Optimizer, *_: object) -> None:
    """An optimiser has no state before its first step, unless it has loaded some."""
    if torch.compiler.is_compiling() or optimiser in _optimisers:
        return
    _optimisers.add(optimiser)
    optimiser.register_state_dict_post_hook(functools.partial(_convert_moments, convert=_as_shard))
    optimiser.register_load_state_dict_pre_hook(_before_loading_moments)
    for layer in _layers:
        for parameter in (vars(layer)["_parameters"].get(name) for name in EXPERT_NAMES):
            if parameter in optimiser.state:
                optimiser.state[parameter] = _converted(
                    layer, optimiser.state[parameter], _as_local
                )


@functools.cache
def _watch_optimisers() -> None:
    register_optimizer_step_pre_hook(_meet_optimiser)


def watch(layer: HoldsExperts) -> None:
    """For each layer, and each copy of one."""
    if layer.group.ranks > 1:
        _layers.add(layer)
        _watch_optimisers()


def add_hooks(layer: HoldsExperts) -> None:
    """A copy of the layer inherits these."""
    layer.register_state_dict_post_hook(_after_saving)
    layer.register_load_state_dict_pre_hook(_before_loading)
