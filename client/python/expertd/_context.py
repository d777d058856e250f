"""What a group's operations share."""

from dataclasses import dataclass, field

from ._member import Member
from ._pool import Pool
from ._watch import Watch


@dataclass(eq=False)
class Context:
    member: Member
    pool: Pool
    ranks: int
    local_experts: int
    top_k: int
    hidden: int
    max_tokens: int
    dtype: str
    has_rounds: bool  # Then a collect reads the inputs of its publish.
    masks: bool
    handles: Watch[int] = field(default_factory=Watch)
