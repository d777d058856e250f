"""The job of ranks that have named none, but share torch.distributed's store."""

import secrets
import sys
from typing import Any

from ._errors import InvalidError


def shared_job(name: str, rank: int, ranks: int) -> str | None:
    """None unless all of the group's ranks can be in this process's world."""
    distributed: Any = sys.modules.get("torch.distributed")
    if not (distributed and distributed.is_available() and distributed.is_initialized()):
        return None
    if not 1 < ranks <= distributed.get_world_size():
        return None
    store = distributed.distributed_c10d._get_default_store()
    if ranks < distributed.get_world_size():  # It may hold replicas, which must not mix either.
        own = distributed.get_rank()
        first = int(store.compare_set(f"expertd/rank/{rank}/{name}", "", str(own)))
        if first != own:
            raise InvalidError(
                f"torch.distributed's ranks {first} and {own} both join group {name!r} as rank "
                f"{rank}: give each replica its own name or job="
            )
    drawn = f"torch-{secrets.token_hex(6)}"
    return str(store.compare_set("expertd/job", "", drawn).decode())
