"""NumPy arrays and torch tensors behind one set of checks."""

import sys
from collections.abc import Collection
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from . import _dtypes
from ._arguments import wrong_type
from ._device import Device
from ._errors import InvalidError

Array: TypeAlias = Any  # A numpy.ndarray or a torch.Tensor.


class Spec(NamedTuple):
    """An array that is yet to be allocated."""

    shape: tuple[int, ...]
    dtype: str


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def is_tensor(array: object) -> bool:
    # Whoever holds a tensor has imported torch.
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def require_on(name: str, array: Array, device: Device) -> None:
    """Refuses anything but a dense array on the device."""
    if isinstance(array, np.ndarray):
        where = "cpu"
    elif is_tensor(array):
        where = str(array.device)
        if array.layout != sys.modules["torch"].strided or array.is_nested:
            raise InvalidError(f"{name} is a sparse or nested tensor, but must be dense")
    else:
        raise wrong_type(name, array, "a NumPy array or a torch tensor")
    if where != device.name:
        raise InvalidError(f"{name} is on {where}, but the group is on {device.name}")


def require(
    name: str, array: Array, device: Device, dtypes: Collection[str], shape: tuple[int | str, ...]
) -> None:
    """Refuses an array that does not fit. Text in `shape` names an extent that is free."""
    require_on(name, array, device)
    if (dtype := _dtypes.name_of(array.dtype)) not in dtypes:
        raise InvalidError(f"{name} has dtype {dtype}, but must be {' or '.join(dtypes)}")
    require_shape(name, array, shape)


def require_shape(name: str, array: Array, shape: tuple[int | str, ...]) -> None:
    found = tuple(array.shape)
    if found != shape and (
        len(found) != len(shape)
        or any(a != b for a, b in zip(found, shape, strict=True) if isinstance(b, int))
    ):
        wanted = ", ".join(map(str, shape))
        raise InvalidError(f"{name} has shape {list(found)}, but must be [{wanted}]")


def is_contiguous(array: Array) -> bool:
    if isinstance(array, np.ndarray):
        return array.flags.c_contiguous and array.flags.aligned
    return bool(array.is_contiguous() and not array.is_neg() and not array.is_conj())


def require_writable(name: str, array: Array) -> None:
    """Refuses an array that cannot be an output."""
    if not is_contiguous(array):
        raise InvalidError(f"{name} must be contiguous")
    if isinstance(array, np.ndarray) and not array.flags.writeable:
        raise InvalidError(f"{name} is read-only")


def contiguous(array: Array) -> Array:
    if is_contiguous(array):
        return array
    if isinstance(array, np.ndarray):
        return np.array(array, order="C")
    return array.detach().resolve_neg().resolve_conj().contiguous()


def take(
    name: str, array: Array, device: Device, dtypes: Collection[str], shape: tuple[int | str, ...]
) -> Array:
    """Checks an input, and returns it or a contiguous copy."""
    require(name, array, device, dtypes, shape)
    return contiguous(array)


def address(array: Array | None) -> int | None:
    """None, which is NULL, for no array or an empty one."""
    if array is None or array.nbytes == 0:
        return None
    return int(array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr())


def overlap(first: Array, second: Array | None) -> bool:
    """Whether two contiguous arrays share memory."""
    a, b = address(first), address(second)
    if a is None or b is None or second is None:
        return False
    return bool(a < b + second.nbytes and b < a + first.nbytes)
