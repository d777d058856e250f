"""A round too large for the reference, whose rows have a formula and are checked in places."""

from ctypes import byref, c_uint64

import numpy as np

from expertd._native import CombineIn, CombineOut, DispatchIn, DispatchOut, check, lib
from harness.arrays import GUARD, POISON, assert_same_bits, read

STRIDE = 251  # Of the rows that are checked, besides those at the boundaries.


class LargeRound:
    """
    Every rank sends max_tokens bfloat16 tokens, and choice k of each names expert k, on rank 0.
    Experts return their rows and weights are ones, so a sum is exactly top_k (a power of two)
    times the token.
    """

    def __init__(self, group):
        self.group, self.shape, self.device = group, group.shape, group.device
        tokens, top_k, hidden = self.shape.max_tokens, self.shape.top_k, self.shape.hidden
        self.per_expert = self.shape.ranks * tokens
        self.capacity = self.per_expert * top_k * (group.rank == 0)
        rows = group.array((tokens, hidden), np.uint16, "daemon")
        for first in range(0, tokens, 512):
            numbers = group.rank * tokens + np.arange(first, min(first + 512, tokens))
            self.device.write(rows.address + first * hidden * 2, self._rows(numbers))
        ids = group.array((tokens, top_k), np.int32, "ordinary")
        ids.write(np.tile(np.arange(top_k), (tokens, 1)))
        self.received = group.array((self.capacity, hidden), np.uint16, "daemon")
        self.combined = group.array((tokens, hidden), np.uint16, "daemon")
        self.counts = group.array(len(self.shape.local_experts(group.rank)), np.int32, "daemon")
        self.received.poison()
        self.counts.poison()
        given = DispatchIn(tokens=tokens, rows=rows.address, ids=ids.address)
        out = DispatchOut(
            capacity=self.capacity, rows=self.received.address, counts=self.counts.address
        )
        self.handle = c_uint64()
        arguments = byref(given), byref(out), self.device.stream, byref(self.handle)
        check(lib.xpd_dispatch(group.pointer, *arguments))

    def _rows(self, numbers):
        """The bits of ordinary values, which differ between any two tokens."""
        columns = np.arange(self.shape.hidden, dtype=np.uint16)
        low, high = (part.astype(np.uint16)[:, None] for part in (numbers % 2048, numbers // 2048))
        return 0x3800 + (low + columns * (2 * high + 1)) % 2048

    def _check(self, name, array, boundaries, expected):
        count, size = array.dimensions[0], self.shape.hidden * 2
        places = np.r_[np.add.outer([0, count, *boundaries], [-1, 0, 1]).ravel(), 0:count:STRIDE]
        places = np.unique(places[(places >= 0) & (places < count)])
        spans = [(array.address + int(place) * size, size) for place in places]
        *rows, before, after = self.device.read(
            [*spans, (array.base, GUARD), (array.address + array.bytes, GUARD)]
        )
        assert_same_bits(name, np.stack(rows).view(np.uint16), expected(places))
        assert_same_bits(f"the guards of {name}", np.r_[before, after], [POISON] * 2 * GUARD)

    def verify(self, unfolded):
        group, shape = self.group, self.shape
        weights = group.array((shape.max_tokens * unfolded, shape.top_k), np.float32, "ordinary")
        weights.write(np.ones(weights.dimensions))
        self.combined.poison()
        given = CombineIn(handle=self.handle.value, rows=self.received.address, unfolded=unfolded)
        out = CombineOut(rows=self.combined.address, weights=weights.address)
        check(lib.xpd_combine(group.pointer, byref(given), byref(out), self.device.stream))
        group.wait()

        counts = read(self.device, {"counts": self.counts})["counts"]
        assert_same_bits("counts", counts, [self.per_expert * (group.rank == 0)] * len(counts))
        wraps = [2**bits // (shape.hidden * 2) for bits in (31, 32)]
        if self.capacity:
            starts = range(0, self.capacity, shape.max_tokens)
            self._check(
                "the received rows",
                self.received,
                [*wraps, *starts],
                lambda rows: self._rows(rows % self.per_expert),
            )
        exponent = (shape.top_k.bit_length() - 1) << 7
        self._check(
            "the combined rows",
            self.combined,
            [
                wrap // per_token % shape.max_tokens
                for wrap in wraps
                for per_token in (1, shape.top_k)
            ],
            lambda tokens: self._rows(group.rank * shape.max_tokens + tokens) + exponent,
        )
