"""Checks of arguments that are not arrays. ctypes alone would truncate them in silence."""

import ctypes
import math
import numbers
import operator
import os
from collections.abc import Mapping
from typing import Any, TypeVar

from ._errors import InvalidError

DEFAULT_SOCKET = "/run/expertd/expertd.sock"
INT32_MAX = 2**31 - 1
T = TypeVar("T")


def chosen_socket(given: str | None) -> str | None:
    return given or os.environ.get("EXPERTD_SOCKET") or None


def wrong_type(name: str, value: object, wanted: str) -> InvalidError:
    return InvalidError(f"{name} is a {type(value).__name__}, but must be {wanted}")


def integer(name: str, value: Any, low: int = -INT32_MAX, high: int = INT32_MAX) -> int:
    if type(value) is int and low <= value <= high:
        return value
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise InvalidError(f"{name} is {value!r}, but must be an integer") from None
    if not low <= number <= high:
        raise InvalidError(f"{name} is {number}, but must be from {low} to {high}")
    return number


def choice(name: str, value: object, choices: Mapping[str, T]) -> T:
    if not isinstance(value, str) or value not in choices:
        raise InvalidError(f"{name} is {value!r}, but must be one of {', '.join(choices)}")
    return choices[value]


def milliseconds(name: str, seconds: object) -> int:
    """0, the library's default, for None."""
    if seconds is None:
        return 0
    if not isinstance(seconds, numbers.Real) or not float(seconds) > 0:
        raise InvalidError(f"{name} is {seconds!r}, but must be a positive number of seconds")
    return math.ceil(min(float(seconds) * 1000, INT32_MAX))


def text(name: str, value: Any) -> bytes:
    try:
        encoded = os.fsencode(value)
    except (TypeError, UnicodeError):
        raise InvalidError(f"{name} is {value!r}, but must be text") from None
    if b"\0" in encoded:
        raise InvalidError(f"{name} is {value!r}, but must not hold a NUL")
    return encoded


def secret_text(secret: Any) -> bytes | None:
    if secret is None:
        return None
    if not isinstance(secret, str) or "\0" in secret:  # The error must not repeat it.
        raise InvalidError("secret must be text without a NUL")
    return text("secret", secret)


def integers(name: str, values: Any) -> list[int]:
    """A sequence or one-dimensional array of integers, as a list."""
    listed = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(listed, list | tuple | range):
        raise InvalidError(f"{name} is {values!r}, but must be a sequence of integers")
    return [integer(f"{name}[{i}]", value) for i, value in enumerate(listed)]


def placement_table(placement: Any, experts: int) -> "ctypes.Array[ctypes.c_int32]":
    owners = integers("placement", placement)
    if len(owners) != experts:
        raise InvalidError(f"placement has {len(owners)} entries, but experts is {experts}")
    return (ctypes.c_int32 * experts)(*owners)


_SWITCH: dict[str, bool | None] = {"auto": None}
_SWITCH |= dict.fromkeys(("1", "true", "on", "yes"), True)
_SWITCH |= dict.fromkeys(("0", "false", "off", "no"), False)


def switch(name: str, value: object) -> bool | None:
    """As people type one in a file or a variable. None for "auto"."""
    if (word := str(value).strip().lower()) not in _SWITCH:
        raise InvalidError(f"{name} is {value!r}, but must be true, false or auto")
    return _SWITCH[word]
