"""The value of "expertd" in vLLM's --additional-config."""

import re
import sys
from dataclasses import dataclass, fields
from typing import Any, Literal

from .._arguments import integer, switch, text
from .._errors import InvalidError

KEY = "expertd"
_SIZE = re.compile(r"\s*([0-9]+(?:\.[0-9]+)?)\s*(?:([KMGT])I?)?B?\s*")
_GROUP_ONLY = {"format", "node_folding", "quantise_combine"}
_WORDS = {
    "priority": ("low", "normal", "high"),
    "format": ("standard", "batched"),
    "quantise_combine": ("fp8",),
}


@dataclass(frozen=True)
class Options:
    socket: str | None = None
    priority: Literal["low", "normal", "high"] = "normal"
    memory_budget: int | None = None
    format: Literal["standard", "batched"] = "standard"
    node_folding: bool | None = None  # By default, where it pays.
    quantise_combine: Literal["fp8"] | None = None
    pool: str | None = None
    model_id: str | None = None  # By default, a hash of the checkpoint.


def options_of(additional_config: object) -> Options | None:
    """None unless the plug-in is asked for."""
    if not isinstance(additional_config, dict):
        return None
    given = additional_config.get(KEY, False)
    if given is False:
        return None
    if given is None or given is True:  # A bare key in YAML gives None.
        return Options()
    if not isinstance(given, dict):
        raise InvalidError(f"{KEY} is {given!r}, but must be an object, such as {{}}")
    known = [field.name for field in fields(Options)]
    for name in given:
        if name not in known:
            raise InvalidError(f"{KEY} has no option {name!r}: it takes {', '.join(known)}")
    values = {name: value for name, value in given.items() if value is not None}
    for name in values.keys() & {"socket", "pool", "model_id"}:
        text(f"{KEY}.{name}", values[name])
    for name in values.keys() & (_GROUP_ONLY if "pool" in values else {"model_id"}):
        raise InvalidError(f"{KEY}.{name} goes only with{'out' * ('pool' in values)} {KEY}.pool")
    if "memory_budget" in values:
        values["memory_budget"] = _bytes(f"{KEY}.memory_budget", values["memory_budget"])
    if "node_folding" in values:
        values["node_folding"] = switch(f"{KEY}.node_folding", values["node_folding"])
    for name, words in _WORDS.items():
        if name in values:
            values[name] = _word(f"{KEY}.{name}", values[name], words)
    return Options(**values)


def _word(name: str, value: object, words: tuple[str, ...]) -> str:
    if (word := str(value).strip().lower()) not in words:
        raise InvalidError(f"{name} is {value!r}, but must be one of {', '.join(words)}")
    return word


def _bytes(name: str, value: Any) -> int:
    """Every unit is a power of 1,024, as in the daemon's flags."""
    if isinstance(value, str):
        if not (size := _SIZE.fullmatch(value.upper())):
            raise InvalidError(f"{name} is {value!r}, but must be a size, such as 512MiB or 2G")
        value = int(float(size[1]) * 1024 ** " KMGT".index(size[2] or " "))
    elif isinstance(value, float) and value.is_integer():  # JSON's 2e9.
        value = int(value)
    return integer(name, value, 1, sys.maxsize)
