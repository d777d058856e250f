"""Loads a model without its routed experts, which a pool's servers have."""

import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import PreTrainedModel

from .. import PoolClient, UnsupportedError, connect
from .._checkpoint import fingerprint
from ..experts._layers import experts_of, holds_experts, shape_of


class _Clients:
    """A model's, by the device and dtype of their rows. They leave when it is dropped."""

    def __init__(self, join: Callable[..., PoolClient]) -> None:
        self._join, self._lock = join, threading.Lock()
        self._clients: dict[tuple[Any, Any], PoolClient] = {}

    def run(self, x: Tensor, ids: Tensor, weights: Tensor, layer: int) -> Tensor:
        with self._lock:
            if (key := (x.device, x.dtype)) not in self._clients:
                self._clients[key] = self._join(device=x.device, dtype=x.dtype)
            out = self._clients[key].run(x, ids, weights.float(), tag=layer)
            if x.is_cuda and not torch.cuda.is_current_stream_capturing():
                self._clients[key].wait()  # A failed call must give no token.
            return out

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Clients":
        return self


class _Run(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(_: Any, clients: _Clients, layer: int, *arrays: Tensor) -> Tensor:
        x, ids, weights = (array.detach() for array in arrays)
        return clients.run(x, ids, weights, layer)

    @staticmethod
    def backward(_: Any, grad: Tensor) -> NoReturn:
        raise UnsupportedError("a pool's experts give no gradients; train with a group")


class PooledExperts(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, clients: _Clients, layer: int) -> None:
        super().__init__()
        self._clients, self._layer = clients, layer

    @torch.compiler.disable(reason="expertd runs the layer in another process")  # type: ignore[untyped-decorator]
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return _Run.apply(self._clients, self._layer, hidden_states, top_k_index, top_k_weights)


def _replace_experts(model: Any, files: list[str] | None, settings: dict[str, Any]) -> list[str]:
    """Gives the names of the modules that have gone."""
    if getattr(model.config, "distributed_config", None):
        raise UnsupportedError(
            "a model with a pool runs in one process, so it takes no distributed_config"
        )
    name, given = settings.pop("pool"), settings.pop("model_id")
    if not given and not (files and files[0].endswith(".safetensors")):
        raise UnsupportedError("only safetensors name their weights to a pool; give model_id")
    layers = experts_of(model)
    identity = given or fingerprint(model.config.model_type, files or [])
    join = functools.partial(connect, name, model=identity, depth=1, **shape_of(layers), **settings)
    # A refusal then comes before minutes are spent on loading.
    with join(dtype=next(iter(layers.values()))[1].down_proj.dtype) as client:
        clients = _Clients(functools.partial(join, shards=client.shards))
    for number, (path, _) in layers.items():
        model.set_submodule(path, PooledExperts(clients, number))
    return [f"{path}." for path, _ in layers.values()]


def watch_loads(settings: Mapping[str, Any]) -> None:
    """Every `from_pretrained` comes through here once its model is made, and has no weights yet."""
    stock = PreTrainedModel._load_pretrained_model
    if hasattr(stock, "__wrapped__"):
        return

    @functools.wraps(stock)
    def load(model: Any, state: Any, files: list[str] | None, *rest: Any, **keywords: Any) -> Any:
        has_experts = any(map(holds_experts, model.modules()))
        gone = _replace_experts(model, files, dict(settings)) if settings and has_experts else []
        info, index = stock(model, state, files, *rest, **keywords)
        info.unexpected_keys = {
            key for key in info.unexpected_keys if not key.startswith(tuple(gone))
        }
        return info, index

    PreTrainedModel._load_pretrained_model = staticmethod(load)
