"""A worker's groups, in the place of vLLM's all-to-all manager."""

from typing import Any, NoReturn

import torch
from vllm.distributed.device_communicators.base_device_communicator import All2AllManagerBase
from vllm.logger import init_logger

from .._errors import Error, UnsupportedError
from .._folding import node_of, pays
from .._group import Group
from .._join import join
from .._names import draw, stem
from .._native import MIN_EXCHANGE_BYTES
from ._options import Options

logger = init_logger("vllm.expertd")  # Only names below "vllm" reach its log.

# The least that the average rank sends in a step whose combines are in place. Below it the copy
# costs no more than the wait for the readers, and the answers may go as lines.
IN_PLACE_BYTES = 1 << 20


class Manager(All2AllManagerBase):  # type: ignore[misc]
    """Layers of one shape share a group.

    Attributes:
        has_shared_experts: Whether anything runs between the halves of a combine.
        in_place_rows: For each group, the capacities that it combines in place. Ranks agree on it.
    """

    def __init__(self, cpu_group: Any, device: Any, model: str, options: Options) -> None:
        super().__init__(cpu_group)
        self.options = options
        self.has_shared_experts = True
        self.in_place_rows: dict[Group, range] = {}
        self._layers: dict[int, tuple[int, Any]] = {}
        self._device = device
        self._stem = stem(model)
        self._groups: dict[tuple[Any, ...], Group] = {}

    def group_for(self, moe: Any, round_robin: bool, by_token: bool) -> Group:
        shape = {
            "experts": moe.num_experts,
            "top_k": moe.experts_per_token,
            "hidden": moe.hidden_dim,
            "max_tokens": -(-moe.max_num_tokens // moe.sp_size),
            "dtype": moe.in_dtype,
        }
        key = (*shape.values(), round_robin, by_token)
        if key not in self._groups:
            ranks = self.world_size
            placement = [e % ranks for e in range(moe.num_experts)] if round_robin else None
            row_bytes = moe.hidden_dim * moe.in_dtype.itemsize
            rows = range(ranks * -(-IN_PLACE_BYTES // row_bytes), ranks * shape["max_tokens"] + 1)
            # A budget is better spent on parcels, and rows that travel or are quantised are copied.
            gains = (
                by_token
                and rows
                and not (
                    self.options.memory_budget or self.internode or self.options.quantise_combine
                )
            )
            area = rows[-1] * row_bytes if gains else None
            group = self._groups[key] = self._join(
                placement=placement, in_place_bytes=area, **shape
            )
            usable = area and not group.host_windows  # Experts would write across PCIe.
            self.in_place_rows[group] = rows if usable else range(0)
        return self._groups[key]

    def tag_for(self, moe: Any) -> int:
        """Every rank makes its layers in one order. Each keeps its config through a reload."""
        return self._layers.setdefault(id(moe), (len(self._layers), moe))[0]

    def _join(self, **shape: Any) -> Group:
        # This also waits for ranks that still load weights, which can outlast a join.
        told = [(draw(self._stem), node_of(self.options.socket))] * self.world_size
        torch.distributed.all_gather_object(told, told[0], group=self.cpu_group)
        (name, secret), folds = told[0][0], self.options.node_folding
        if folds is None:
            folds = pays((node for _, node in told), shape["top_k"], late_weights=False)
        group = join(
            name,
            rank=self.rank,
            ranks=self.world_size,
            device=self._device,
            socket=self.options.socket,
            executor="daemon" if self._device.type == "cpu" else "inline",
            folded_only=True,
            node_folding=folds,
            exchange_bytes=MIN_EXCHANGE_BYTES,  # It makes no exchange, so budgets can be smaller.
            priority=self.options.priority,
            secret=secret,
            memory_budget=self.options.memory_budget,
            self_contained_graphs=True,  # vLLM captures a graph for each layer and batch size.
            **shape,
        )
        logger.info(
            "expertd: rank %d of %d in group %s has %d of %d experts",
            *(group.rank, group.ranks, group.name, len(group.local_experts), group.experts),
        )
        return group

    @property
    def joined(self) -> bool:
        return bool(self._groups)

    def check(self) -> None:
        for group in self._groups.values():
            group.check()

    def max_sms_used(self) -> int:
        """Kernels run on the compute stream, so microbatches need leave them no SMs."""
        return 0

    def destroy(self) -> None:
        while self._groups:
            try:
                self._groups.popitem()[1].close()
            except Error as error:  # The rest of the shutdown must go on.
                logger.warning("expertd: %s", error)

    def checkpoint_prepare(self) -> NoReturn:
        raise UnsupportedError("a worker in an expertd group cannot be checkpointed")
