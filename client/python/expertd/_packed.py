"""The calls of a decode step, with their structs packed as bytes."""

import ctypes
import struct
from collections.abc import Callable
from ctypes import c_uint64, c_void_p
from types import SimpleNamespace
from typing import Any

from ._native import _PROTOTYPES, lib

IdOut = c_uint64 * 1  # Receives a handle or an operation.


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


def _without_pointer_checks(name: str) -> Any:
    function = lib[name]  # Unlike an attribute, this is a new object.
    function.restype, *arguments = _PROTOTYPES[name]
    function.argtypes = [c_uint64 if kind is c_uint64 else c_void_p for kind in arguments]
    return function


# These take bytes from packer() for each struct, and an IdOut for each result.
unchecked = SimpleNamespace(
    **{
        name: _without_pointer_checks(name)
        for name in _PROTOTYPES
        if name.startswith(("xpd_dispatch", "xpd_combine"))
    }
)
