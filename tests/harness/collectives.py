"""One rank's barrier, all-reduce or exchange: its arrays, its call, and its check."""

import numpy as np

from expertd._native import AllReduce as AllReduceCall
from expertd._native import Exchange as ExchangeCall
from expertd._native import Transfer, check, lib
from harness.arrays import POISON, assert_same_bits, read
from harness.reference import DTYPES

OPS = ("sum", "max")
EPSILONS = {"bfloat16": 2.0**-8, "float16": 2.0**-11, "float32": 2.0**-24}


def barrier(group):
    check(lib.xpd_barrier(group.pointer, group.device.stream))


def seeded_terms(seed, ranks, count, dtype):
    """[ranks, count], of magnitudes so unlike that the order of a sum shows in its bits."""
    rng = np.random.default_rng([seed, count])
    values = rng.standard_normal((ranks, count)) * 2.0 ** rng.integers(-8, 8, (ranks, count))
    return values.astype(np.float32).astype(DTYPES[dtype])


def reduced(terms, op):
    """The bits that the header promises."""
    with np.errstate(all="ignore"):
        wide = terms.astype(np.float64)
        if op == "max":
            result = wide.max(axis=0)
            has_plus_zero = ((wide == 0) & ~np.signbit(wide)).any(axis=0)
            result[(result == 0) & has_plus_zero] = 0.0
        else:
            result = np.zeros(terms.shape[1], np.float32)
            for term in terms:
                result += term.astype(np.float32)
        rounded = result.astype(np.float32).astype(terms.dtype)
    bits = rounded.view(f"u{terms.itemsize}")
    bits[np.isnan(result)] = np.iinfo(bits.dtype).max >> 1
    return rounded


class AllReduce:
    """Without `memory`, the input and the output each get a seeded choice."""

    def __init__(self, group, count, dtype="float32", op="sum", in_place=False, memory=None):
        self.group, self.count, self.dtype, self.op = group, count, dtype, op
        self.output = group.array(count, DTYPES[dtype], memory)
        self.input = self.output if in_place else group.array(count, DTYPES[dtype], memory, guard=0)
        self.call = AllReduceCall(out=self.output.address, count=count)
        self.call.dtype, self.call.op = list(DTYPES).index(dtype), OPS.index(op)
        setattr(self.call, "in", self.input.address)
        self.load(0)

    def load(self, terms):
        """Takes every rank's terms, or a seed, and poisons the output."""
        if isinstance(terms, int):
            terms = seeded_terms(terms, self.group.shape.ranks, self.count, self.dtype)
        self.terms = terms
        self.output.poison()
        self.input.write(terms[self.group.rank])
        return self

    def run(self):
        check(lib.xpd_all_reduce(self.group.pointer, self.call, self.group.device.stream))
        return self

    def verify(self):
        self.group.wait()
        name = f"the {self.op} of {self.count} {self.dtype}"
        got = read(self.group.device, {name: self.output})[name]
        assert_same_bits(name, got, reduced(self.terms, self.op))
        return got

    def verify_against_float64(self):
        """For a sum of finite terms: it has float32's error for each rank, and rounds only once."""
        got, wide = self.verify().astype(np.float64), self.terms.astype(np.float64)
        exact, scale = wide.sum(axis=0), np.abs(wide).sum(axis=0)
        bound = EPSILONS[self.dtype] * np.abs(exact) + len(wide) * 2.0**-23 * scale + 2.0**-25
        assert (np.abs(got - exact) <= bound).all(), f"a sum of {self.count} {self.dtype} is off"


class Exchange:
    """`messages` are the whole group's (source, reader, bytes), in the order of their sends.

    Each side's messages lie in `arrays` arrays, with a gap of 0 to 31 bytes before each.
    """

    def __init__(self, group, messages, memory=None, arrays=1):
        self.group, self.messages = group, messages
        numbered = list(enumerate(messages))
        sends = [
            (n, reader, size) for n, (source, reader, size) in numbered if source == group.rank
        ]
        receives = [(n, source, size) for n, (source, to, size) in numbered if to == group.rank]
        # Only the order for each peer has to match the sends'.
        receives.sort(key=lambda receive: -receive[1])
        self.inputs, self._sent, self.sends = self._lay_out(sends, memory, arrays)
        self.outputs, self._received, self.receives = self._lay_out(receives, memory, arrays)
        self.call = ExchangeCall(sends=self.sends, receives=self.receives)
        self.call.send_count, self.call.receive_count = len(sends), len(receives)
        self.load(0)

    def _lay_out(self, transfers, memory, count):
        ends, places = [0] * count, []
        for i, (number, _, size) in enumerate(transfers):
            start = ends[i % count] + (0, 1, 4, 16, 31)[number % 5]
            if number % 2 == 0:
                start += -start % 16
            places.append((number, i % count, start))
            ends[i % count] = start + size
        arrays = [self.group.array(end, np.uint8, memory) for end in ends]
        table = (Transfer * len(transfers))()
        for entry, (_, peer, size), (_, array, start) in zip(table, transfers, places, strict=True):
            entry.data = arrays[array].address + start if size else None
            entry.bytes, entry.peer = size, peer
        return arrays, places, table

    def _images(self, arrays, places):
        images = [np.full(array.bytes, POISON, np.uint8) for array in arrays]
        for number, array, start in places:
            size = self.messages[number][2]
            rng = np.random.default_rng([self.seed, number])
            images[array][start : start + size] = rng.integers(0, POISON, size, np.uint8)
        return images

    def load(self, seed):
        """Gives the messages new contents, and poisons the outputs."""
        self.seed = seed
        for array, image in zip(self.inputs, self._images(self.inputs, self._sent), strict=True):
            array.write(image)
        for array in self.outputs:
            array.poison()
        return self

    def run(self):
        check(lib.xpd_exchange(self.group.pointer, self.call, self.group.device.stream))
        return self

    def verify(self):
        """Checks the receives, and that the gaps between them are still poisoned."""
        self.group.wait()
        arrays = {f"array {i} of the receives": array for i, array in enumerate(self.outputs)}
        images = self._images(self.outputs, self._received)
        for (name, got), image in zip(read(self.group.device, arrays).items(), images, strict=True):
            assert_same_bits(name, got, image)


def ring(ranks, size):
    return [(rank, (rank + 1) % ranks, size) for rank in range(ranks)]


def seeded_messages(seed, ranks, count, sizes):
    rng = np.random.default_rng(seed)
    peers = rng.integers(ranks, size=(count, 2)).tolist()
    return [(source, reader, int(rng.choice(sizes))) for source, reader in peers]
