"""include/expertd.h in ctypes, name for name. Every call releases the GIL."""

import ctypes
import os
from ctypes import POINTER, c_char_p, c_int, c_int32, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from ._errors import Error, from_status

OK = 0
ERR_INVALID, ERR_BUSY, ERR_NO_MEMORY, ERR_UNSUPPORTED, ERR_NO_DAEMON, ERR_CAPACITY = range(1, 7)
ERR_MISMATCH, ERR_TIMEOUT, ERR_RANK_LOST, ERR_DAEMON_LOST, ERR_INTERRUPTED = range(7, 12)
ERR_DEVICE, ERR_SYSTEM, ERR_DENIED, ERR_UNANSWERED = range(12, 16)
BF16, FP16, FP32 = range(3)
INT32, INT64 = range(2)
DEVICE_CPU, DEVICE_CUDA = range(2)
EXECUTOR_AUTO, EXECUTOR_DAEMON, EXECUTOR_INLINE = range(3)
ON_FAILURE_FAIL, ON_FAILURE_MASK = range(2)
PRIORITY_NORMAL, PRIORITY_LOW, PRIORITY_HIGH = range(3)
FORMAT_PLAIN, FORMAT_FP8, FORMAT_FP8_POW2, FORMAT_FP8_UE8M0, FORMAT_PREQUANTISED = range(5)
FORMAT_FP8_PER_TOKEN, FORMAT_NVFP4, FORMAT_MXFP8, FORMAT_MXFP4 = range(5, 9)
LAYOUT_BY_EXPERT, LAYOUT_BY_EXPERT_PADDED, LAYOUT_BY_TOKEN = range(3)
SCALES_ROW_MAJOR, SCALES_COLUMN_MAJOR, SCALES_SWIZZLED = range(3)
REDUCE_SUM, REDUCE_MAX = range(2)
MAX_EXTRA_BYTES = 16384
MIN_EXCHANGE_BYTES, MAX_EXCHANGE_BYTES = 16, 1 << 30

# The type of Config.interrupted. Cast one to c_void_p, and keep it alive until xpd_leave().
Interrupted = ctypes.CFUNCTYPE(c_int, c_void_p)


class _Sized(ctypes.Structure):
    def __init__(self, **fields: Any) -> None:
        super().__init__(ctypes.sizeof(self), **fields)


class Config(_Sized):
    _fields_ = [
        ("size", c_size_t),
        ("name", c_char_p),
        ("socket", c_char_p),
        ("rank", c_int32),
        ("ranks", c_int32),
        ("experts", c_int32),
        ("top_k", c_int32),
        ("hidden", c_int32),
        ("max_tokens", c_int32),
        ("placement", c_void_p),
        ("dtype", c_int),
        ("device", c_int),
        ("executor", c_int),
        ("on_failure", c_int),
        ("depth", c_int32),
        ("folded_only", c_int32),
        ("gpu", c_int32),
        ("sms", c_int32),
        ("join_timeout_ms", c_int32),
        ("timeout_ms", c_int32),
        ("interrupted", c_void_p),
        ("context", c_void_p),
        ("exchange_bytes", c_size_t),
        ("label", c_char_p),
        ("priority", c_int),
        ("mask_after_ms", c_int32),
        ("secret", c_char_p),
        ("memory_budget", c_size_t),
        ("node_folding", c_int32),
        ("self_contained_graphs", c_int32),
        ("in_place_bytes", c_size_t),
        ("job", c_char_p),
    ]


class GroupInfo(_Sized):
    _fields_ = [
        ("size", c_size_t),
        ("local_experts", c_void_p),
        ("local_expert_count", c_int32),
        ("executor", c_int),
        ("depth", c_int32),
        ("sms", c_int32),
        ("failure", c_void_p),
        ("exchange_bytes", c_size_t),
        ("round_rows", c_int32),
        ("host_windows", c_int32),
        ("warning", c_char_p),
        ("max_tokens", c_int32),
        ("shards", c_int32),
    ]


class PoolConfig(_Sized):
    _fields_ = [
        ("size", c_size_t),
        ("name", c_char_p),
        ("socket", c_char_p),
        ("label", c_char_p),
        ("secret", c_char_p),
        ("model", c_char_p),
        ("shards", c_int32),
        ("shard", c_int32),
        ("experts", c_int32),
        ("top_k", c_int32),
        ("hidden", c_int32),
        ("max_tokens", c_int32),
        ("placement", c_void_p),
        ("dtype", c_int),
        ("format", c_int),
        ("answer_format", c_int),
        ("scale_words", c_int32),
        ("extra_bytes", c_int32),
        ("device", c_int),
        ("executor", c_int),
        ("gpu", c_int32),
        ("sms", c_int32),
        ("self_contained_graphs", c_int32),
        ("memory_budget", c_size_t),
        ("interrupted", c_void_p),
        ("context", c_void_p),
        ("priority", c_int),
        ("depth", c_int32),
        ("timeout_ms", c_int32),
        ("patience_ms", c_int32),
        ("linger_us", c_int32),
        ("idle_ms", c_int32),
    ]


class Taken(ctypes.Structure):
    _fields_ = [("tag", c_int32), ("tokens", c_int32), ("reserved", c_int32 * 2)]


class CallShape(_Sized):
    _fields_ = [
        ("size", c_size_t),
        ("experts", c_int32),
        ("top_k", c_int32),
        ("hidden", c_int32),
        ("max_tokens", c_int32),
        ("dtype", c_int),
        ("sms", c_int32),
    ]


class DispatchIn(_Sized):
    _fields_ = [
        ("size", c_size_t),
        ("tokens", c_int32),
        ("format", c_int),
        ("rows", c_void_p),
        ("ids", c_void_p),
        ("weights", c_void_p),
        ("id_type", c_int),
        ("scale_words", c_int32),
        ("scales", c_void_p),
        ("scale_token_stride", c_int32),
        ("scale_word_stride", c_int32),
        ("repeat", c_uint64),
        ("tag", c_int32),
        ("extra_bytes", c_int32),
        ("extra", c_void_p),
        ("shape", c_void_p),
        ("in_rank", c_void_p),
        ("global_scale", c_void_p),
    ]


class DispatchOut(_Sized):
    _fields_ = [
        ("size", c_size_t),
        ("layout", c_int),
        ("capacity", c_int32),
        ("alignment", c_int32),
        ("scale_order", c_int),
        ("rows", c_void_p),
        ("scales", c_void_p),
        ("counts", c_void_p),
        ("offsets", c_void_p),
        ("source_counts", c_void_p),
        ("sources", c_void_p),
        ("weights", c_void_p),
        ("ids", c_void_p),
        ("id_type", c_int),
        ("reserved", c_int32),
        ("lacking", c_void_p),
        ("extra", c_void_p),
        ("all_counts", c_void_p),
        ("in_place", c_int32),
        ("reserved_2", c_int32),
    ]


class CountChoices(_Sized):
    _fields_ = [
        ("size", c_size_t),
        ("ids", c_void_p),
        ("id_type", c_int),
        ("tokens", c_int32),
        ("top_k", c_int32),
        ("experts", c_int32),
        ("node_ranks", c_int32),
        ("reserved", c_int32),
        ("by_expert", c_void_p),
        ("by_rank", c_void_p),
        ("by_node", c_void_p),
        ("in_rank", c_void_p),
    ]


class CombineIn(_Sized):
    _fields_ = [
        ("size", c_size_t),
        ("handle", c_uint64),
        ("rows", c_void_p),
        ("unfolded", c_int32),
        ("in_place", c_int32),
        ("tag", c_int32),
        ("extra_bytes", c_int32),
        ("extra", c_void_p),
        ("shape", c_void_p),
        ("weights", c_void_p),
        ("format", c_int),
        ("reserved", c_int32),
    ]


class CombineOut(_Sized):
    _fields_ = [
        ("size", c_size_t),
        ("rows", c_void_p),
        ("weights", c_void_p),
        ("bias", c_void_p * 2),
        ("lacking", c_void_p),
        ("extra", c_void_p),
    ]


class AllReduce(_Sized):
    _fields_ = [
        ("size", c_size_t),
        ("in", c_void_p),
        ("out", c_void_p),
        ("count", c_size_t),
        ("dtype", c_int),
        ("op", c_int),
        ("lacking", c_void_p),
        ("tag", c_int32),
        ("reserved", c_int32),
    ]


class Transfer(ctypes.Structure):
    _fields_ = [
        ("data", c_void_p),
        ("bytes", c_size_t),
        ("peer", c_int32),
        ("reserved", c_int32),
    ]


class Exchange(_Sized):
    _fields_ = [
        ("size", c_size_t),
        ("sends", POINTER(Transfer)),
        ("receives", POINTER(Transfer)),
        ("send_count", c_int32),
        ("receive_count", c_int32),
        ("lacking", c_void_p),
        ("tag", c_int32),
        ("reserved", c_int32),
    ]


class Readmit(_Sized):
    _fields_ = [
        ("size", c_size_t),
        ("placement", c_void_p),
        ("absent", c_void_p),
        ("timeout_ms", c_int32),
        ("reserved", c_int32),
    ]


class Timing(_Sized):
    _fields_ = [
        ("size", c_size_t),
        ("epoch", c_uint64),
        ("peer_ns", c_uint64),
        ("network_ns", c_uint64),
        ("moving_ns", c_uint64),
        ("last_rank", c_int32),
        ("reserved", c_int32),
    ]


_GROUP = _STREAM = c_void_p
_ID_OUT = POINTER(c_uint64)  # A handle or an operation.
_PROTOTYPES: dict[str, tuple[Any, ...]] = {  # The result, then the arguments.
    "xpd_version": (c_char_p,),
    "xpd_status_name": (c_char_p, c_int),
    "xpd_last_error": (c_char_p,),
    "xpd_group_bytes": (c_int, POINTER(Config), c_int32, POINTER(c_size_t)),
    "xpd_join": (c_int, POINTER(Config), POINTER(_GROUP)),
    "xpd_leave": (None, _GROUP),
    "xpd_group_info": (c_int, _GROUP, POINTER(GroupInfo)),
    "xpd_check": (c_int, _GROUP),
    "xpd_retry": (c_int, _GROUP),
    "xpd_abandon_call": (c_int, _GROUP, c_int, c_char_p),
    "xpd_await_failure": (c_int, c_void_p, c_int32),
    "xpd_wait": (c_int, _GROUP, _STREAM),
    "xpd_alloc": (c_int, _GROUP, c_size_t, POINTER(c_void_p)),
    "xpd_in_place_area": (c_int, _GROUP, POINTER(c_void_p)),
    "xpd_in_place_reserve": (c_int, _GROUP, c_size_t),
    "xpd_free": (c_int, c_void_p),
    "xpd_dispatch": (c_int, _GROUP, POINTER(DispatchIn), POINTER(DispatchOut), _STREAM, _ID_OUT),
    "xpd_dispatch_publish": (c_int, _GROUP, POINTER(DispatchIn), _STREAM, _ID_OUT, _ID_OUT),
    "xpd_dispatch_collect": (c_int, _GROUP, c_uint64, POINTER(DispatchOut), _STREAM),
    "xpd_dispatch_counts": (c_int, _GROUP, c_uint64, _STREAM, c_void_p, c_void_p),
    "xpd_count_choices": (c_int, _GROUP, POINTER(CountChoices), _STREAM),
    "xpd_combine": (c_int, _GROUP, POINTER(CombineIn), POINTER(CombineOut), _STREAM),
    "xpd_combine_publish": (c_int, _GROUP, POINTER(CombineIn), _STREAM, _ID_OUT),
    "xpd_combine_collect": (c_int, _GROUP, c_uint64, POINTER(CombineOut), _STREAM),
    "xpd_handle_max_tokens": (c_int, _GROUP, c_uint64, POINTER(c_int32)),
    "xpd_handle_release": (c_int, _GROUP, c_uint64),
    "xpd_barrier": (c_int, _GROUP, _STREAM),
    "xpd_tagged_barrier": (c_int, _GROUP, c_int32, _STREAM),
    "xpd_all_reduce": (c_int, _GROUP, POINTER(AllReduce), _STREAM),
    "xpd_exchange": (c_int, _GROUP, POINTER(Exchange), _STREAM),
    "xpd_mask": (c_int, _GROUP, c_int32),
    "xpd_masked": (c_int, _GROUP, c_void_p),
    "xpd_departed": (c_int, _GROUP, c_void_p),
    "xpd_readmit": (c_int, _GROUP, POINTER(Readmit)),
    "xpd_mark": (c_int, _GROUP, _STREAM, c_char_p),
    "xpd_last_timing": (c_int, _GROUP, POINTER(Timing)),
    "xpd_connect": (c_int, POINTER(PoolConfig), POINTER(_GROUP)),
    "xpd_serve": (c_int, POINTER(PoolConfig), POINTER(_GROUP)),
    "xpd_run": (c_int, _GROUP, POINTER(DispatchIn), POINTER(CombineOut), _STREAM),
    "xpd_run_publish": (c_int, _GROUP, POINTER(DispatchIn), _STREAM, _ID_OUT),
    "xpd_run_collect": (c_int, _GROUP, c_uint64, POINTER(CombineOut), _STREAM),
    "xpd_take": (c_int, _GROUP, POINTER(DispatchOut), c_void_p, _STREAM),
    "xpd_take_publish": (c_int, _GROUP, _STREAM, _ID_OUT),
    "xpd_take_collect": (c_int, _GROUP, c_uint64, POINTER(DispatchOut), c_void_p, _STREAM),
    "xpd_answer": (c_int, _GROUP, c_void_p, _STREAM),
}


PATH = os.environ.get("EXPERTD_LIBRARY") or str(Path(__file__).parent / "lib" / "libexpertd.so")


def _load() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(PATH)
    except OSError as error:
        raise ImportError(
            f"cannot load libexpertd ({error}): run `pip install .`, or set EXPERTD_LIBRARY"
        ) from None
    for name, (result, *arguments) in _PROTOTYPES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


lib = _load()


def last_error(status: int) -> Error:
    """The exception for the status that this thread's last call returned."""
    message = lib.xpd_last_error().decode(errors="replace")
    return from_status(lib.xpd_status_name(status).decode(), message)


def check(status: int) -> None:
    """Raises the exception for a status, unless it is OK."""
    if status != OK:
        raise last_error(status)
