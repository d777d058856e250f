"""Poisoned arrays on a device, between guard bytes."""

import numpy as np

POISON = 0xFE  # Huge as a float, and negative but not -1 as an integer.
GUARD = 256
MEMORIES = ("daemon", "ordinary", "unaligned_daemon", "unaligned_ordinary")


class Array:
    """`memory` is one of MEMORIES, or "area". An array with no elements has a NULL address."""

    def __init__(self, group, dimensions, dtype, memory, guard=GUARD):
        self.device = group.device
        self.dimensions, self.dtype = dimensions, np.dtype(dtype)
        self.bytes = int(np.prod(dimensions)) * self.dtype.itemsize
        self.before = guard + (self.dtype.itemsize if memory.startswith("unaligned") else 0)
        self.extent = max(self.before + self.bytes + guard, 1)
        allocate = group.carve if memory.endswith("daemon") else self.device.allocate
        allocate = group.carve_area if memory == "area" else allocate
        self.base = allocate(self.extent)
        self.address = self.base + self.before if self.bytes else None

    def poison(self):
        self.device.fill(self.base, POISON, self.extent)

    def write(self, values):
        values = np.ascontiguousarray(values, self.dtype)
        assert values.nbytes <= self.bytes, f"{values.shape} does not fit {self.dimensions}"
        if values.nbytes:
            self.device.write(self.address, values)


def read(device, arrays):
    """The contents of arrays, by name, once their guards are seen to be whole."""
    images = device.read([(array.base, array.extent) for array in arrays.values()])
    contents = {}
    for (name, array), image in zip(arrays.items(), images, strict=True):
        before, body, after = np.split(image, [array.before, array.before + array.bytes])
        assert (before == POISON).all(), f"bytes before {name} were overwritten"
        assert (after == POISON).all(), f"bytes after {name} were overwritten"
        contents[name] = body.view(array.dtype).reshape(array.dimensions)
    return contents


def assert_same_bits(name, got, expected):
    expected = np.asarray(expected).astype(got.dtype, copy=False)
    assert got.shape == expected.shape, f"{name} has shape {got.shape}, not {expected.shape}"
    bits = f"u{got.dtype.itemsize}"
    wrong = got.view(bits) != expected.view(bits)
    if wrong.any():
        at = tuple(np.argwhere(wrong)[0].tolist())
        raise AssertionError(
            f"{name} differs in {wrong.sum()} of {got.shape} elements, first at {at}: "
            f"{got[at]} ({got.view(bits)[at]:#x}), "
            f"not {expected[at]} ({expected.view(bits)[at]:#x})"
        )
