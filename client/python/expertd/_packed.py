"""The calls of a decode step, with their structs packed as bytes."""

import ctypes
import struct
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from ._native import _PROTOTYPES, lib

_STEPS = tuple(
    f"xpd_{name}" for name in "dispatch combine count handle_release run take answer".split()
)


def packer(kind: type[ctypes.Structure]) -> tuple[int, Callable[..., bytes]]:
    """A struct's size, and a function from all its fields to its bytes. NULL is 0.

    That is much quicker than setting the fields, and threads share nothing.
    """
    codes = ""
    for field in kind._fields_:
        member: Any = field[1]
        is_array = issubclass(member, ctypes.Array)
        codes += member._type_._type_ * member._length_ if is_array else member._type_
    layout = struct.Struct(codes)
    return layout.size, layout.pack


# Without argtypes, whose checks take longer than some calls. So each argument must be a ctypes
# object, or bytes from packer(): a bare int would be cut to 32 bits.
unchecked = SimpleNamespace(
    **{
        name: lib[name]  # Unlike an attribute, this is a new object.
        for name in _PROTOTYPES
        if name.startswith(_STEPS)
    }
)
