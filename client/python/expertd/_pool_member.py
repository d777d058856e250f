"""What a pool's clients and servers share."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Literal, TypeVar

from ._arrays import Array
from ._formats import Quantise
from ._group import Group

Own = TypeVar("Own", bound="PoolMember")


@dataclass(frozen=True)
class Rows:
    """How a pool's rows travel to its servers."""

    quantise: Quantise | None
    scales: tuple[int, str] | None  # The width and dtype of a client's own.
    extra: tuple[tuple[int, ...], str] | None  # The shape and dtype of a token's side data.


class PoolMember:
    """The library makes a group of each, in which the daemon stands in for the other ranks."""

    def __init__(self, group: Group, model: str, shards: int, rows: Rows) -> None:
        self._group, self._context, self._rows = group, group._context, rows
        self.name, self.model, self.shards = group.name, model, shards
        self.experts, self.top_k, self.hidden = group.experts, group.top_k, group.hidden
        self.max_tokens, self.dtype = group.max_tokens, group.dtype
        self.device, self.executor = group.device, group.executor

    def check(self) -> None:
        """As `Group.check()`."""
        self._group.check()

    def wait(self) -> None:
        """As `Group.wait()`."""
        self._group.wait()

    def empty(
        self,
        shape: int | Sequence[int],
        dtype: Any = None,
        *,
        kind: Literal["numpy", "torch"] | None = None,
    ) -> Array:
        """As `Group.empty()`."""
        return self._group.empty(shape, dtype, kind=kind)

    def close(self) -> None:
        """Leaves the pool, as `Group.close()` does a group. Nobody else notices."""
        self._group.close()

    def __enter__(self: Own) -> Own:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        exception: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._group.__exit__(kind, exception, traceback)

    def __deepcopy__(self: Own, memo: dict[int, Any]) -> Own:
        """A copy of a model shares it."""
        return self

    def __repr__(self) -> str:
        state = "closed" if self._context.member.closed else f"{self.device}, {self.executor}"
        return f"<expertd.{type(self).__name__} of {self.name!r}, {state}>"
