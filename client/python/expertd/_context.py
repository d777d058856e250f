"""What a group's operations share."""

from ctypes import c_uint64
from dataclasses import dataclass, field

from ._kinds import Kinds
from ._member import Member
from ._packed import unchecked
from ._recycler import Recycler
from ._shapes import Extents
from ._watch import Watch


@dataclass(eq=False)
class Context:
    member: Member
    recycler: Recycler
    rank: int
    ranks: int
    experts: int
    local_experts: int
    top_k: int
    hidden: int
    max_tokens: int
    dtype: str
    streams: bool  # Then a call may have any number of tokens, and a collect reads its inputs.
    node_folding: bool  # Then the collect of a combine with weights does so too.
    masks: bool
    handles: Watch[c_uint64] = field(default_factory=Watch)

    def __post_init__(self) -> None:
        self.kinds: Kinds = self.recycler.kinds
        self.dtypes = (self.dtype,)
        self.set_local_experts(self.local_experts)

    def set_local_experts(self, count: int) -> None:
        self.local_experts = count
        self.extents = Extents(
            self.rank,
            self.ranks,
            self.experts,
            count,
            self.top_k,
            self.hidden,
            self.dtype,
            self.masks,
        )

    def release_dropped(self, group: object) -> int:
        """For `member.call()`: releases the handles that have been dropped.

        A release is safe in a capture. It makes no CUDA call, and the library gives a handle that
        one graph has used to no other graph and to no eager call.
        """
        handles, status = self.handles, 0
        while handles.dead and not status and (handle := handles.take()) is not None:
            status = unchecked.xpd_handle_release(group, handle)
        return status
