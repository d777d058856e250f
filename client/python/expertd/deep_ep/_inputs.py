"""Arguments are converted where that is exact, and otherwise refused by name."""

import sys
from typing import Any, NoReturn, cast

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .. import _arguments, _arrays, _dtypes
from .._device import Device
from .._errors import InvalidError, UnsupportedError

Shape = tuple[int | str, ...]  # Text names an extent that is free.
Kind = tuple[tuple[Any, ...], tuple[Any, ...]]  # Dtypes as they are; those that widen to the first.

ROWS: Kind = (torch.bfloat16, torch.float16), ()
_BYTES = "float8_e4m3fn", "float8_e5m2", "int8", "uint8", "float4_e2m1fn_x2"
BYTES: Kind = tuple(getattr(torch, name) for name in _BYTES if hasattr(torch, name)), ()
SCALES: Kind = (torch.float32, torch.int32), (torch.bfloat16, torch.float16)
WEIGHTS: Kind = (torch.float32,), (torch.bfloat16, torch.float16)
IDS: Kind = (
    (torch.int64, torch.int32),
    (torch.int16, torch.int8, torch.uint32, torch.uint16, torch.uint8),
)
FLAGS: Kind = (torch.bool,), ()

# As in expertd.h, so that a refusal can use the names of DeepEP's arguments.
MAX_EXPERTS, MAX_TOP_K, MAX_HIDDEN, MAX_TOKENS, MAX_RANKS = 4096, 32, 32768, 65536, 1024
MAX_CALL_TOKENS = 262144
NODE_RANKS = 8  # What DeepEP's interface takes a node to hold, wherever the ranks are.

_uniform = (
    WeakIdKeyDictionary()
)  # Global scales, and the version at which their elements were equal.


def refuse(call: str, keywords: dict[str, Any]) -> NoReturn:
    raise UnsupportedError(f"expertd's {call}() does not support {', '.join(keywords)}")


def answers_to(dtype: Any) -> Kind:
    """What a combine takes, after a dispatch of that dtype. Experts answer bytes in BF16."""
    return (torch.float16 if dtype is torch.float16 else torch.bfloat16,), ()


def is_wrapper(tensor: Tensor) -> bool:
    """Whether it is of a subclass that handles torch's operations, and may have no memory."""
    return bool(type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__)


def awaited(tensor: Tensor) -> Tensor:
    """The result of a functional collective, once the current stream has waited for it."""
    module = sys.modules.get("torch.distributed._functional_collectives")
    if module and isinstance(tensor, module.AsyncCollectiveTensor):
        return tensor.trigger_wait()
    return tensor


def _unwrap(name: str, tensor: Tensor) -> Tensor:
    """Only its own class knows a wrapper's values, so that is asked to copy them."""
    tensor = awaited(tensor)
    if not is_wrapper(tensor):
        return tensor
    plain = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    try:
        if torch._subclasses.fake_tensor.is_fake(tensor):
            raise TypeError("it has no values")
        with torch.no_grad():
            plain.copy_(tensor)
    except Exception as error:
        kind = type(tensor).__name__
        raise InvalidError(f"{name} is a {kind}, which gives no plain tensor: {error}") from error
    return plain


def _require(name: str, tensor: Any, dtypes: tuple[Any, ...], shape: Shape) -> None:
    if not isinstance(tensor, Tensor):
        raise _arguments.wrong_type(name, tensor, "a torch tensor")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        raise InvalidError(f"{name} is a sparse, nested or meta tensor, but must be dense")
    if tensor.dtype not in dtypes:
        found, wanted = _dtypes.name_of(tensor.dtype), " or ".join(map(_dtypes.name_of, dtypes))
        raise InvalidError(f"{name} has dtype {found}, but must be {wanted}")
    _arrays.require_shape(name, tensor, shape)


def is_ready(tensor: Any, device: Any, dtypes: tuple[Any, ...]) -> bool:
    """Whether a kernel can use it as it is, shape apart. This is the hot path's only check."""
    return bool(
        type(tensor) is Tensor
        and tensor.dtype in dtypes
        and tensor.device == device
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and not tensor.is_neg()
    )


def take(
    name: str, tensor: Any, device: Any, kind: Kind, shape: Shape, any_strides: bool = False
) -> Tensor:
    """An input, on the device, in a dtype that the kernels take, and contiguous."""
    native, widened = kind
    if is_ready(tensor, device, native) and not (tensor.requires_grad or tensor.is_nested):
        found, first, last = tensor.shape, shape[0], shape[-1]
        if found == shape or (
            len(found) == len(shape) <= 2
            and (type(first) is str or found[0] == first)
            and (type(last) is str or found[-1] == last)
        ):
            return cast(Tensor, tensor)
    _require(name, tensor, native + widened, shape)
    if tensor.device != device and device.type == "cuda":
        if torch.cuda.is_current_stream_capturing():
            raise InvalidError(f"{name} is on {tensor.device}, but a graph needs it on {device}")
    if is_wrapper(tensor):
        tensor = _unwrap(name, tensor)
    dtype = tensor.dtype if tensor.dtype in native else native[0]
    tensor = tensor.detach().resolve_neg().to(device, dtype)
    return tensor if any_strides else tensor.contiguous()


def require_output(name: str, tensor: Any, device: Any, dtype: Any, shape: Shape) -> None:
    """An output may have any strides that give each element its own place."""
    _require(name, tensor, (dtype,), shape)
    if is_wrapper(tensor):
        raise _arguments.wrong_type(name, tensor, "a plain tensor, as it is written to")
    if tensor.device != device:
        raise InvalidError(f"{name} is on {tensor.device}, but the buffer is on {device}")
    if any(n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True)):
        raise InvalidError(f"{name} is an expanded tensor, so it cannot be written")


def take_rows(x: Any, device: Any) -> tuple[Tensor, Tensor | None]:
    """BF16 or FP16 rows, or rows of bytes and perhaps their scales."""
    scales = None
    if not isinstance(x, tuple | list):
        rows = take("x", x, device, (ROWS[0] + BYTES[0], ()), ("tokens", "hidden"))
    elif len(x) != 2:
        raise InvalidError(f"x has {len(x)} items, but must be a tensor, or rows and their scales")
    else:
        rows = take("x[0]", x[0], device, BYTES, ("tokens", "hidden"))
        scales = take("x[1]", x[1], device, SCALES, (rows.shape[0], "words"), any_strides=True)
        _arguments.integer("the width of x[1]", scales.shape[1], 1, -(-rows.shape[1] // 4))
    _arguments.integer("the width of x", rows.shape[1], 1, MAX_HIDDEN)
    return rows, scales


def take_ids(topk_idx: Any, device: Any, tokens: int | str) -> Tensor:
    ids = take("topk_idx", topk_idx, device, IDS, (tokens, "top_k"))
    _arguments.integer("the width of topk_idx", ids.shape[1], 1, MAX_TOP_K)
    return ids


def take_experts(name: str, experts: Any, ranks: int) -> int:
    count = _arguments.integer(name, experts, 1, MAX_EXPERTS)
    if count % ranks:
        raise InvalidError(f"{name} is {count}, but must be a multiple of the {ranks} ranks")
    return count


def check_ids(ids: Tensor, experts: int) -> None:
    """A GPU's ids are checked by the kernel, which skips bad ones for a later call to report."""
    if ids.is_cuda or not ids.numel():
        return
    values = ids.numpy()  # Its reductions take a fraction of the time of torch's.
    if values.min() < -1 or values.max() >= experts:
        bad = values[(values < -1) | (values >= experts)][0]
        raise InvalidError(f"topk_idx holds {bad}, but ids must be from -1 to {experts - 1}")


def check_tokens(tokens: int, name: str, most: int) -> None:
    if tokens > most:
        raise InvalidError(f"x has {tokens} tokens, but {name} is {most}")


def take_global_scale(scale: Any, device: Any, where: Device) -> Tensor:
    """vLLM gives one for each local expert. A comparison waits, so only a change repeats it."""
    flat = scale.flatten() if isinstance(scale, Tensor) else scale
    taken = take("x_global_scale", flat, device, WEIGHTS, ("experts",))
    if not len(taken):
        raise InvalidError("x_global_scale is empty")
    version = 0 if scale.is_inference() else scale._version
    if len(taken) > 1 and _uniform.get(scale) != version:
        if where.capturing():
            raise InvalidError(
                "an x_global_scale of several elements needs a call before a capture"
            )
        if taken.min() != taken.max():
            raise InvalidError(
                "x_global_scale's elements differ, but a row has one for all its experts"
            )
        _uniform[scale] = version
    return taken
