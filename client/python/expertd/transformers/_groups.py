"""A model's groups: one for each shape of layer, joined when that shape first runs."""

import contextlib
import itertools
import os
import weakref
from typing import Any, Literal

import torch

from .. import Error, Group, join
from .._names import draw, stem
from ._pooled import watch_loads

_settings: dict[str, Any] = {}
_pool_settings: dict[str, Any] = {}  # Empty without a pool.


def configure(
    *,
    socket: str | os.PathLike[str] | None = None,
    max_tokens: int = 1024,
    priority: Literal["low", "normal", "high"] = "normal",
    memory_budget: int | None = None,
    timeout: float | None = None,
    pool: str | None = None,
    model_id: str | None = None,
) -> None:
    """Sets how models that are loaded from now on join. What is not given has its default again.

    Args:
        socket: This rank's daemon. Default: $EXPERTD_SOCKET, or /run/expertd/expertd.sock.
        max_tokens: The most tokens that a rank sends at once. A longer batch goes in pieces, so
            this bounds memory and not prompts.
        priority, memory_budget, timeout: As for `expertd.join()`.
        pool: A model then loads no routed experts, and sends its tokens to this pool's servers.
        model_id: Names the weights to the pool. Default: a hash of the checkpoint.
    """
    _settings.update(
        socket=socket,
        max_tokens=max_tokens,
        priority=priority,
        memory_budget=memory_budget,
        timeout=timeout,
    )
    _pool_settings.clear()
    if pool is not None:
        _pool_settings.update(_settings, pool=pool, model_id=model_id)
        watch_loads(_pool_settings)


configure()


class Groups:
    """All ranks of the mesh make this together. It leaves its groups when dropped, or at exit."""

    def __init__(self, config: Any, mesh: Any) -> None:
        self.layer_numbers = itertools.count()
        self._config, self._mesh = config, mesh
        # The text part of a composite model has a config of its own, without the name.
        model = getattr(config, "name_or_path", "") or getattr(config, "model_type", "")
        self._stem = stem(str(model))
        self._settings = dict(_settings)
        self._by_shape: dict[tuple[Any, ...], Group] = {}
        self._require_daemons()
        weakref.finalize(self, _leave, self._by_shape)

    def _gather(self, value: Any) -> list[Any]:
        values = [None] * self._mesh.size()
        torch.distributed.all_gather_object(values, value, group=self._mesh.get_group())
        return values

    def _require_daemons(self) -> None:
        """Fails on every rank if one cannot join, before minutes are spent on loading weights."""
        problem = None
        try:
            name, _ = draw(f"{self._stem}-check")
            join(name, rank=0, ranks=1, experts=1, top_k=1, hidden=1, **self._settings).close()
        except Error as error:
            problem = type(error), str(error)
        for rank, theirs in enumerate(self._gather(problem)):
            if theirs:
                kind, cause = theirs
                raise kind(f"expert-parallel rank {rank} cannot use expertd: {cause}")

    def serving(self, experts: int, top_k: int, x: torch.Tensor) -> Group:
        shape = experts, top_k, x.shape[1], x.dtype, x.device
        if shape not in self._by_shape:
            # This also waits for ranks that are still loading, which could outlast a join.
            name, secret = self._gather(draw(self._stem))[0]
            self._by_shape[shape] = join(
                name,
                rank=self._mesh.get_local_rank(),
                ranks=self._mesh.size(),
                experts=experts,
                top_k=top_k,
                hidden=x.shape[1],
                dtype=x.dtype,
                device=x.device,
                folded_only=True,
                secret=secret,
                **self._settings,
            )
        return self._by_shape[shape]


# Each value keeps the two objects of its key alive, so their ids cannot be reused.
_by_model: weakref.WeakValueDictionary[tuple[int, int], Groups] = weakref.WeakValueDictionary()


def groups_of(config: Any, mesh: Any) -> Groups:
    """Models share nothing, because each rank's garbage collector drops one at its own time."""
    key = id(config), id(mesh)
    groups = _by_model.get(key)
    if groups is None:
        groups = _by_model[key] = Groups(config, mesh)
    return groups


def _leave(groups: dict[Any, Group]) -> None:
    for group in groups.values():
        with contextlib.suppress(Error):  # Every result has been checked already.
            group.close()
