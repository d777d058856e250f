"""Keeps a failed replay from ending, so that nobody reads its results before the guard has acted.

A gate is a node that waits until the group's failure word is 0. Between kernels it would cost
several microseconds each time. But failure is sticky, so a graph needs just one for each group, as
a leaf after its last combine. Each combine that is captured takes it over from the one before.
"""

import ctypes
import functools
import weakref
from ctypes import POINTER, byref, c_int, c_size_t, c_uint64, c_void_p
from typing import Any, NamedTuple

import torch

from .._errors import DeviceError
from .._group import Group, _info
from .._member import Member

_WAIT_UNTIL_EQUAL = _SET_DEPENDENCIES = 1


class _Gate(NamedTuple):
    capture: int
    node: int
    after: dict[int, list[int]]  # By stream, since two streams' combines may end in any order.


_gates: "weakref.WeakKeyDictionary[Member, _Gate]" = weakref.WeakKeyDictionary()


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    if result := getattr(_driver(), name)(*arguments):
        raise DeviceError(f"{name} returned {result}")


def _array(nodes: list[int]) -> Any:
    return (c_void_p * len(nodes))(*nodes)


def _capture_of(stream: c_void_p) -> tuple[int, c_void_p, list[int]]:
    """Its number, its graph, and the nodes that the stream's next one will follow."""
    number, graph, nodes, count = c_uint64(), c_void_p(), POINTER(c_void_p)(), c_size_t()
    outputs = c_int(), number, graph, nodes, count
    _call("cuStreamGetCaptureInfo_v2", stream, *map(byref, outputs))
    return number.value, graph, list(nodes[: count.value])


def is_gated(member: Member) -> bool:
    return member in _gates


def gate(group: Group) -> None:
    """Call it just after a combine's collect has been captured on the current stream."""
    member = group._member
    raw = torch.cuda.current_stream(member.device.ordinal).cuda_stream
    stream = c_void_p(raw)
    capture, graph, last = _capture_of(stream)
    held = _gates.get(member)
    if held is None or held.capture != capture:
        word = c_uint64(_info(member).failure)
        _call("cuStreamWaitValue32_v2", stream, word, 0, _WAIT_UNTIL_EQUAL)
        (node,) = _capture_of(stream)[2]
        _call(
            "cuStreamUpdateCaptureDependencies",
            stream,
            _array(last),
            c_size_t(len(last)),
            _SET_DEPENDENCIES,
        )
        _gates[member] = _Gate(capture, node, {raw: last})
        return
    before = {node for nodes in held.after.values() for node in nodes}
    held.after[raw] = last
    now = {node for nodes in held.after.values() for node in nodes}
    for name, nodes in (
        ("cuGraphAddDependencies", now - before),
        ("cuGraphRemoveDependencies", before - now),
    ):
        for node in nodes:
            _call(name, graph, _array([node]), _array([held.node]), c_size_t(1))
